//! What a rank, or the CollNet switch, needs in order to turn its part of a plan into something launchable.

use std::sync::Arc;

use collbench_core::Result;
use collbench_core::collective::Transport;
use collbench_core::event::Direction;
use collbench_schedule::flat::{Awaited, Port, Wire};
use collbench_schedule::lower::{Bindings, LANE_STATE_BYTES, Link};
use foldhash::HashMap;

use super::Config;
use super::Links;
use super::plan::RankPlan;
use crate::device::{Buffer, Device, Memory, Slab};
use crate::executor::{DeviceAbortFlag, DeviceStatus, Executable, LaunchConfig};
use crate::transport::{Adapters, Connections, End, Proxy, Recording, Route};

pub struct RankContext {
    pub rank: u32,
    pub device: Device,
    pub status: Arc<DeviceStatus>,
    pub connections: Connections,
    ranks: u32,
    /// Launches never overlap, so they share this. It is replaced when one needs more.
    scratch: Option<Arc<Memory>>,
    /// For the programs, and their lanes' counters.
    slab: Slab,
}

/// A program, with everything of the library's that it points to.
pub struct LoadedProgram {
    pub executable: Executable,
    pub ends: HashMap<Link, Arc<End>>,
    /// The slowest link.
    pub transport: Transport,
    pub traced: bool,
    /// For each link through a proxy, if the program is traced: its messages in a launch, and their times.
    pub recordings: Vec<(Link, u64, Recording)>,
    _scratch: Option<Arc<Memory>>,
    _lane_state: Buffer,
}

impl RankContext {
    pub fn new(
        rank: u32,
        device: Device,
        links: &Links,
        proxy: Option<Arc<Proxy>>,
        abort: &DeviceAbortFlag,
        config: &Config,
        adapters: Adapters,
    ) -> Result<Self> {
        let route = |peer| Route {
            transport: links.between(rank, peer).transport,
            is_apart: links.are_apart(rank, peer),
        };
        let routes = (0..=links.ranks()).map(route).collect();
        Ok(Self {
            rank,
            device: device.clone(),
            slab: Slab::new(device.clone()),
            status: Arc::new(DeviceStatus::new(&device, abort.clone())?),
            connections: Connections::new(rank, device, routes, proxy, config.slowdown, adapters),
            ranks: links.ranks(),
            scratch: None,
        })
    }

    /// `ends` are those of the part's links.
    pub fn load(
        &mut self,
        part: &RankPlan,
        wire: Wire,
        ends: HashMap<Link, Arc<End>>,
        setup: LaunchConfig,
    ) -> Result<LoadedProgram> {
        let RankPlan { schedule, calls, .. } = part;
        if self.scratch.as_ref().map_or(0, |scratch| scratch.bytes()) < schedule.scratch_bytes {
            self.scratch = None;
            self.scratch = Some(Memory::on(&self.device, schedule.scratch_bytes)?);
        }
        let scratch = self.scratch.clone().filter(|_| schedule.scratch_bytes > 0);
        let lane_state = self.slab.take(schedule.lanes.len() as u64 * LANE_STATE_BYTES)?;
        let mut program = schedule.lower(&Bindings {
            rank: self.rank,
            ranks: self.ranks,
            wire,
            calls,
            ends: &ends.iter().map(|(&link, end)| (link, end.addresses)).collect(),
            scratch: scratch.as_ref().map_or(0, |scratch| scratch.address()),
            lane_state: lane_state.address(),
        })?;
        let is_direct = |peer| !self.connections.transport(peer).uses_proxy();
        self.connections.slowdown.mark(&mut program, self.rank, is_direct);
        let record = |port: &Port| {
            let link = awaited_link(Awaited::from_code(port.stall_code)?)?;
            Some((link, port.advance, ends[&link].record(port.advance as usize)?))
        };
        let ports = program.lanes.iter().flat_map(|lane| &lane.ports);
        let recordings = ports.filter(|_| setup.traced).filter_map(record).collect();
        let transport = ends.keys().map(|link| self.connections.transport(link.peer)).max();
        Ok(LoadedProgram {
            executable: Executable::load(program, &mut self.slab, &self.status, setup)?,
            transport: transport.unwrap_or(Transport::None),
            ends,
            traced: setup.traced,
            recordings,
            _scratch: scratch,
            _lane_state: lane_state,
        })
    }
}

/// The link on which a lane waits, unless it waits for another lane.
pub fn awaited_link(awaited: Awaited) -> Option<Link> {
    match awaited {
        Awaited::Data { peer, channel } => Some(Link { direction: Direction::Recv, peer, channel }),
        Awaited::Credit { peer, channel } => Some(Link { direction: Direction::Send, peer, channel }),
        Awaited::Lane { .. } => None,
    }
}
