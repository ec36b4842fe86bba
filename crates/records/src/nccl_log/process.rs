//! One process's communicators and calls, as its log's messages tell them.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::path::Path;

use collbench_core::collective::{Collective, DataType};

use super::line::{Message, Text};
use super::setup::Setup;
use crate::{Call, Group, Operation, Record, Source};

/// By NCCL's numbers.
const TYPES: [DataType; 12] = {
    use DataType::{Bf16, F8E4M3, F8E5M2, F16, F32, F64, I8, I32, I64, U8, U32, U64};
    [I8, U8, I32, U32, I64, U64, F16, F32, F64, Bf16, F8E4M3, F8E5M2]
};

#[derive(Default)]
pub struct Process {
    pub host: Option<String>,
    pub label: Option<String>,
    pub version: Option<String>,
    pub setup: Setup,
    communicators: Vec<Communicator>,
    /// The latest at each address.
    by_address: HashMap<String, usize>,
    /// Their groups are positions among the communicators.
    calls: Vec<Call>,
}

#[derive(Default)]
struct Communicator {
    group: Group,
    device: Option<u32>,
    bus_id: Option<String>,
    is_complete: bool,
    collectives: u64,
}

impl Process {
    /// Whether a message shows a new process with this one's number, as in a container that was restarted.
    pub fn is_ended_by(&self, text: Text) -> bool {
        // A process logs this once, before its first communicator.
        text.lower.starts_with("cudadriverversion ") && self.setup.driver.is_some()
    }

    /// `None` if it is a call's message, and cannot be read.
    pub fn note(&mut self, Message { text, device, .. }: &Message) -> Option<()> {
        if let Some((name, _)) = text.around(": opcount") {
            return self.note_call(name.lower, *text, *device);
        }
        let is_init = text.has(" - init ") || text.has(" nnodes ");
        match text.word_after("comm").filter(|_| is_init) {
            Some(address) => self.note_init(address, *text, *device),
            None if text.lower.starts_with("nccl version ") => self.version = version_in(*text),
            None => self.setup.note(*text),
        }
        Some(())
    }

    fn note_init(&mut self, address: &str, text: Text, device: Option<u32>) {
        // An address may be used again once its communicator is destroyed.
        if self.by_address.get(address).is_some_and(|&at| self.communicators[at].is_complete) {
            self.by_address.remove(address);
        }
        let parent = text.word_after("parent").and_then(|it| self.by_address.get(it));
        let parent = parent.map(|&at| &self.communicators[at].group.name).filter(|name| !name.is_empty());
        // From 2.23 to 2.30, a split's line has no identifier.
        let of_split = parent.zip(text.word_after("color")).map(|(parent, color)| {
            let number = text.word_after("childcount").or(text.word_after("splitcount")).unwrap_or_default();
            format!("{parent}/{number}.{color}")
        });
        // That of a split is zero in some releases before.
        let name = text.word_after("commid").filter(|&id| id != "0x0").map(String::from).or(of_split);
        let at = self.position_of(address);
        let own = &mut self.communicators[at];
        own.device = text.value("cudadev").or(own.device).or(device);
        own.bus_id = text.value("busid").or(own.bus_id.take());
        own.is_complete = text.has("init complete");
        let group = &mut own.group;
        group.size = text.value("nranks").unwrap_or(group.size);
        group.position = text.value("rank").or(group.position);
        group.nodes = text.value("nnodes").or(group.nodes);
        name.into_iter().for_each(|name| group.name = name);
        if own.is_complete {
            self.setup.note_initialised();
        }
    }

    fn note_call(&mut self, name: &str, text: Text, device: Option<u32>) -> Option<()> {
        let operation = match name {
            "send" => Operation::Send(text.value("root")),
            "recv" => Operation::Recv(text.value("root")),
            // Such as the one-sided calls.
            _ => match name.parse() {
                Ok(collective) => Operation::Collective(collective),
                Err(_) => return Some(()),
            },
        };
        let size: u32 = text.after("[nranks=")?.lower.split_once(']')?.0.parse().ok().filter(|&it| it > 0)?;
        let dtype = *TYPES.get(text.value::<usize>("datatype")?)?;
        let blocks = operation.collective()?.most_blocks(size);
        let bytes = text.value::<u64>("count")?.checked_mul(dtype.bytes() * blocks)?;
        // In a log without `INIT`, only this shows that an address has been used again.
        let address = text.word_after("comm").unwrap_or_default();
        if self
            .by_address
            .get(address)
            .is_some_and(|&at| ![0, size].contains(&self.communicators[at].group.size))
        {
            self.by_address.remove(address);
        }
        let at = self.position_of(address);
        let own = &mut self.communicators[at];
        (own.group.size, own.device) = (size, own.device.or(device));
        let is_collective = matches!(operation, Operation::Collective(_));
        own.collectives += u64::from(is_collective);
        // `opCount` is no sequence number, so calls are counted, if the log shows the communicator from its start.
        let sequence = (is_collective && own.is_complete).then_some(own.collectives);
        let (group, dtype, bytes) = (Some(at as u32), Some(dtype), Some(bytes));
        self.calls.push(Call { group, operation, dtype, bytes, sequence, ..Call::default() });
        self.join_all_to_all(size as usize);
        Some(())
    }

    /// Before 2.28, an all-to-all is a send and a receive with each rank in turn, the rank itself among them.
    fn join_all_to_all(&mut self, ranks: usize) {
        let Some(start) = self.calls.len().checked_sub(2 * ranks).filter(|_| ranks > 1) else { return };
        let (calls, first) = (&self.calls[start..], &self.calls[start]);
        let is_exchange = |(peer, two): (u32, &[Call])| {
            let (send, receive) = (Operation::Send(Some(peer)), Operation::Recv(Some(peer)));
            let operations = [two[0].operation, two[1].operation];
            two.iter().all(|call| call.group == first.group)
                && (operations == [send, receive] || operations == [receive, send])
        };
        if (0..).zip(calls.chunks(2)).all(is_exchange) {
            let sent = calls.iter().filter(|call| matches!(call.operation, Operation::Send(_)));
            let bytes = sent.filter_map(|call| call.bytes).reduce(u64::saturating_add);
            let whole =
                Call { operation: Operation::Collective(Collective::AllToAll), bytes, ..first.clone() };
            self.calls.splice(start.., [whole]);
        }
    }

    fn position_of(&mut self, address: &str) -> usize {
        self.by_address.get(address).copied().unwrap_or_else(|| {
            self.by_address.insert(address.into(), self.communicators.len());
            self.communicators.push(Communicator::default());
            self.communicators.len() - 1
        })
    }

    /// One for each GPU that it drives. If `has_gaps`, calls may be missing, and their numbers would be wrong.
    pub fn into_records(self, path: &Path, has_gaps: bool) -> Vec<Record> {
        let Self { host, version: nccl_version, setup, communicators, calls, .. } = self;
        let empty =
            Record { host, nccl_version, setup: Some(setup.into()), ..Record::new(Source::NcclLog, path) };
        let (mut by_device, mut places) = (BTreeMap::new(), Vec::new());
        // In containers that share a host name and a process id, each GPU may be device 0.
        let buses =
            BTreeSet::from_iter(communicators.iter().filter_map(|it| Some((it.device, it.bus_id.clone()?))));
        for Communicator { group, device, bus_id, .. } in communicators {
            let of_device = || buses.iter().find(|bus| bus.0 == device).map(|bus| bus.1.clone());
            let device = (device, bus_id.clone().or_else(of_device));
            let record = by_device.entry(device.clone()).or_insert_with(|| empty.clone());
            places.push((device, record.groups.len() as u32));
            record.groups.push(group);
            record.bus_id = record.bus_id.take().or(bus_id);
        }
        for call in calls {
            let (ref device, group) = places[call.group.unwrap_or_default() as usize];
            let call = Call { group: Some(group), sequence: call.sequence.filter(|_| !has_gaps), ..call };
            if let Some(record) = by_device.get_mut(device) {
                record.calls.push(call);
            }
        }
        if by_device.is_empty() { vec![empty] } else { by_device.into_values().collect() }
    }
}

/// From a banner such as `NCCL version 2.27.3+cuda12.9`.
pub fn version_in(text: Text) -> Option<String> {
    let version = text.after("nccl version ")?.lower.split(['+', ' ']).next()?;
    version.starts_with(|it: char| it.is_ascii_digit()).then(|| version.into())
}
