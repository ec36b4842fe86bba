//! PyTorch's names for operations and types, which its traces and dumps share.

use collbench_core::collective::names::fold;
use collbench_core::collective::{Collective, DataType};

use crate::Operation;

/// Each of PyTorch's versions and back ends has its own spellings, such as `_allgather_base` and `allGatherSingleImpl`.
pub fn operation(name: &str) -> Operation {
    use Collective::*;
    // A name stands before those that it contains.
    const NAMES: [(&str, Operation); 12] = [
        ("barrier", Operation::Barrier),
        ("allreduce", Operation::Collective(AllReduce)),
        ("allgather", Operation::Collective(AllGather)),
        ("reducescatter", Operation::Collective(ReduceScatter)),
        ("alltoall", Operation::Collective(AllToAll)),
        ("broadcast", Operation::Collective(Broadcast)),
        ("reduce", Operation::Collective(Reduce)),
        ("gather", Operation::Collective(Gather)),
        ("scatter", Operation::Collective(Scatter)),
        ("sendrecv", Operation::Collective(SendRecv)),
        ("send", Operation::Send(None)),
        ("recv", Operation::Recv(None)),
    ];
    let name = fold(name);
    NAMES.iter().find(|(part, _)| name.contains(part)).map_or(Operation::Unknown, |(_, operation)| *operation)
}

/// The type that NCCL is given, and how many such elements make one of PyTorch's.
fn dtype(name: &str) -> Option<(DataType, u64)> {
    use DataType::*;
    Some(match name {
        "Float" => (F32, 1),
        "BFloat16" => (Bf16, 1),
        "Half" => (F16, 1),
        "Double" => (F64, 1),
        "Long" => (I64, 1),
        "Int" => (I32, 1),
        "Char" => (I8, 1),
        "UInt32" => (U32, 1),
        "UInt64" => (U64, 1),
        "Float8_e4m3fn" => (F8E4M3, 1),
        "Float8_e5m2" => (F8E5M2, 1),
        "Byte" | "Bool" | "Float8_e4m3fnuz" | "Float8_e5m2fnuz" | "Float8_e8m0fnu" | "Float4_e2m1fn_x2" => {
            (U8, 1)
        }
        "ComplexHalf" => (F16, 2),
        "ComplexFloat" => (F32, 2),
        "ComplexDouble" => (F64, 2),
        _ => return None,
    })
}

/// What PyTorch says of a call's buffers.
pub struct Buffers<'a> {
    pub dtype: &'a str,
    pub input_elements: u64,
    pub output_elements: u64,
}

impl Buffers<'_> {
    pub fn dtype(&self) -> Option<DataType> {
        Some(dtype(self.dtype)?.0)
    }

    /// nccl-tests' size.
    pub fn bytes(&self, operation: Operation, ranks: u32) -> Option<u64> {
        let elements = match operation {
            // Only the root has the larger buffer.
            Operation::Collective(Collective::Gather) => self.input_elements.checked_mul(ranks.into())?,
            Operation::Collective(Collective::Scatter) => self.output_elements.checked_mul(ranks.into())?,
            _ => self.input_elements.max(self.output_elements),
        };
        let (dtype, parts) = dtype(self.dtype)?;
        elements.checked_mul(parts * dtype.bytes())
    }
}

/// A list inside a string, such as `[0, 2]`. It is empty if PyTorch shortened it with `...`.
pub fn list<T: serde::de::DeserializeOwned>(text: &str) -> Vec<T> {
    serde_json::from_str(text).unwrap_or_default()
}

/// A group's description, unless it is what PyTorch writes for none.
pub fn description(text: &str) -> Option<String> {
    (!matches!(text, "" | "undefined")).then(|| text.into())
}
