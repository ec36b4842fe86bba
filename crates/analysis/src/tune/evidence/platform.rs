//! Chooses the rows to advise from. Times of different engines, versions or hardware are never mixed.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use collbench_core::collective::names::counted;
use collbench_core::collective::{Backend, GemmShape};
use collbench_core::{Error, Result};
use collbench_run::{Engine, Row, Status};

use crate::grouped;
use crate::tune::Basis;

/// What rows must share to be candidates.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Platform<'a> {
    pub engine: Engine,
    pub backend: Backend,
    pub shared_gpu: bool,
    pub virtual_nodes: bool,
    pub nccl_version: Option<&'a str>,
    pub overlap: Option<GemmShape>,
}

impl<'a> Platform<'a> {
    /// Of those that `rows` ran on, the one that is most like a production job.
    pub fn choose(rows: &[&'a Row], engine: Option<Engine>) -> Result<Self> {
        // Wrong data must not be passed over for a platform that has none.
        let ran = rows.iter().filter(|row| matches!(row.status, Status::Ok | Status::Wrong));
        let platforms = BTreeSet::from_iter(ran.map(|row| Self::of(row)));
        let allowed = platforms.into_iter().filter(|it| engine.is_none_or(|engine| engine == it.engine));
        allowed.max_by_key(Self::preference).ok_or_else(|| {
            let whose = engine.map_or(String::new(), |engine| format!(" of the {engine} engine"));
            Error::Invalid(format!("no row{whose} is `ok`, so there is nothing to tune from"))
        })
    }

    /// Its rows, and a warning for those of each other platform that could have been chosen.
    pub fn select(self, rows: &[&'a Row], engine: Option<Engine>) -> (Vec<&'a Row>, Vec<String>) {
        let allowed = rows.iter().filter(|row| engine.is_none_or(|engine| engine == row.cell.engine));
        let mut platforms = grouped(allowed.map(|&row| (Self::of(row), row)));
        let own = platforms.remove(&self).unwrap_or_default();
        let warning = |(other, rows): (Self, Vec<&Row>)| {
            let rows = counted(rows.len(), "row");
            format!("The limits and rules are for {}, and leave out {rows} of {}.", self.name(), other.name())
        };
        (own, platforms.into_iter().map(warning).collect())
    }

    pub fn of(row: &'a Row) -> Self {
        Self {
            engine: row.cell.engine,
            backend: row.cell.backend,
            shared_gpu: row.shared_gpu,
            virtual_nodes: row.virtual_nodes,
            nccl_version: row.cell.nccl_version.as_deref(),
            overlap: row.overlap.map(|overlap| overlap.shape),
        }
    }

    pub fn of_basis(basis: &'a Basis) -> Self {
        let &Basis { engine, backend, shared_gpu, virtual_nodes, overlap, .. } = basis;
        Self {
            engine,
            backend,
            shared_gpu,
            virtual_nodes,
            overlap,
            nccl_version: basis.nccl_version.as_deref(),
        }
    }

    fn preference(&self) -> impl Ord + use<> {
        let version: Vec<u32> =
            self.nccl_version.unwrap_or_default().split('.').map_while(|part| part.parse().ok()).collect();
        let is_real = (self.engine == Engine::Nccl, self.backend == Backend::Cuda);
        (is_real, Reverse((self.shared_gpu, self.virtual_nodes)), version, self.overlap.is_some())
    }

    /// Such as `NCCL 2.27.5 on a shared GPU`.
    pub fn name(&self) -> String {
        let mut name = match (self.engine, self.nccl_version) {
            (Engine::Native, _) => "the native engine".into(),
            (Engine::Nccl, None) => "NCCL".into(),
            (Engine::Nccl, Some(version)) => format!("NCCL {version}"),
        };
        name += match (self.backend, self.shared_gpu) {
            (Backend::Cpu, _) => " on the CPU",
            (_, true) => " on a shared GPU",
            (_, false) => "",
        };
        name += if self.virtual_nodes { " with virtual nodes" } else { "" };
        name.extend(self.overlap.map(|shape| format!(" beside {shape}")));
        name
    }

    pub fn caveat(&self) -> Option<String> {
        let is_real = (self.engine, self.backend) == (Engine::Nccl, Backend::Cuda);
        (!is_real || self.shared_gpu || self.virtual_nodes)
            .then(|| format!("Not measured for NCCL on a cluster: this advice comes from {}.", self.name()))
    }
}
