//! Tests of MSCCL files that need the crate's insides.

mod corpus;
