//! The values of those axes that only a run has.

use collbench_core::named_enum;

named_enum! {
    /// Whose collectives are measured.
    pub enum Engine as "engine" {
        Native = "native",
        Nccl = "nccl",
    }
}

named_enum! {
    /// What the engine is told about the buffers beforehand.
    pub enum Buffers as "kind of buffer" {
        Plain = "plain",
        /// Each rank has registered its own.
        Registered = "registered",
        /// They lie in a window that all ranks have registered together.
        Symmetric = "symmetric",
    }
}

named_enum! {
    /// How operations reach the device.
    pub enum Launch as "launch mode" {
        Eager = "eager",
        Graph = "graph",
    }
}
