//! What a communicator's ranks agree on about the network between its nodes, and which adapter each channel uses.

use std::sync::Arc;

use collbench_core::collective::{Backend, Transport};
use collbench_core::fabric::{FabricOutline, RankAdapters};
use collbench_core::{Error, Result};
use collbench_schedule::MAX_MESSAGE_BYTES;
use collbench_topology::NetworkKind;

use super::Config;
use super::Links;
use super::select::Selector;
use crate::device::{Device, Memory};
use crate::job::{Job, silence_limit};
use crate::transport::fabric::{Fabric, Provider, ProviderQuery};
use crate::transport::{self, Adapters, Proxy, Tcp};

pub struct NetworkSetup {
    /// `None` if no link uses a proxy.
    pub transport: Option<Transport>,
    provider: Option<Arc<Provider>>,
    /// The longest message that every rank's adapters take.
    pub message_bytes: u64,
    /// Why the proxies cannot use the ranks' buffers, if they cannot.
    pub obstacle: Option<String>,
}

impl NetworkSetup {
    /// All ranks must call this.
    pub fn agree(job: &Job, device: &Device, links: &Links, config: &Config) -> Result<Self> {
        let transport =
            (1..job.ranks()).map(|peer| links.between(0, peer).transport).find(|it| it.uses_proxy());
        let mut network =
            Self { transport, provider: None, message_bytes: MAX_MESSAGE_BYTES, obstacle: None };
        if transport != Some(Transport::Fabric) {
            network.obstacle = device.gpu().map(|_| "TCP reaches only host memory".into());
            return Ok(network);
        }
        let gpu_memory = asks_for_gpu_memory(device.backend(), config);
        network.obstacle = gpu_memory.clone().err();
        let find = |address| {
            let (settings, provider) = (&config.settings, config.hooks().fabric_provider);
            let query = ProviderQuery {
                settings,
                provider,
                address: Some(address),
                gpu_memory: gpu_memory == Ok(true),
            };
            Provider::find(query).map_err(|cause| job.blame(Error::invalid("--transport fabric", cause)))
        };
        let own = job.address().and_then(find);
        let told = own.as_ref().map(|own| (own.name.clone(), own.is_ordered, own.message_bytes));
        let (all, mut own) = (job.agree(told.map_err(Error::clone))?, own?);
        if let Some(other) = all.iter().position(|(provider, ..)| *provider != all[0].0) {
            let [first, second] =
                [0, other].map(|rank| format!("{} has {}", job.name(rank as u32), all[rank].0));
            return Err(Error::invalid(
                "--transport fabric",
                format!("{first}, and {second}. FI_PROVIDER chooses one"),
            ));
        }
        own.is_ordered =
            config.hooks().trusts_fabric_order && all.iter().all(|&(_, is_ordered, _)| is_ordered);
        network.message_bytes = all.iter().map(|&(.., bytes)| bytes).fold(MAX_MESSAGE_BYTES, u64::min);
        Ok(Self { provider: Some(Arc::new(own)), ..network })
    }

    /// The nets that the topology is searched with.
    pub fn nets(&self) -> NetworkKind<'_> {
        self.provider.as_ref().map_or(NetworkKind::Sockets, |it| NetworkKind::Adapters(&it.adapters))
    }

    /// One for each proxy.
    pub fn open(&self, job: &Job, config: &Config) -> Result<Box<dyn transport::Network>> {
        let limit = silence_limit(config.timeout);
        Ok(match &self.provider {
            Some(provider) => Box::new(Fabric::new(provider.clone(), limit)?),
            None => Box::new(Tcp::listen(job.address()?, limit).map_err(|error| job.blame(error))?),
        })
    }

    /// Gives this rank's channels their adapters, tries its GPU's memory on them, and notes in the selector's outline
    /// what all ranks found. All must call this.
    pub fn assign(
        &mut self,
        job: &Job,
        device: &Device,
        proxy: Option<&Proxy>,
        selector: &mut Selector,
    ) -> Result<Adapters> {
        let Some((provider, proxy)) = self.provider.clone().zip(proxy) else {
            return Ok(Adapters::default());
        };
        let names = Vec::from_iter(provider.adapters.iter().map(|adapter| adapter.name.as_str()));
        let (adapters, warning) = choose(&names, selector.nics.as_ref());
        let named = |positions: &[usize]| Vec::from_iter(positions.iter().map(|&at| names[at].to_string()));
        let own = RankAdapters { send: named(&adapters.sending), receive: named(&adapters.receiving) };
        let tried = match self.obstacle.take() {
            Some(obstacle) => Ok(Err(obstacle)),
            None => try_gpu_memory(device, proxy, &adapters).map_err(|error| job.blame(error)),
        };
        let all = job.agree(tried.map(|tried| (own, warning, provider.rdma_obstacle.clone(), tried)))?;

        self.obstacle = all.iter().find_map(|(.., tried)| tried.clone().err());
        let gpu_memory = device.gpu().map(|_| match &self.obstacle {
            Some(obstacle) => format!("staged through pinned memory: {obstacle}"),
            None if all.iter().any(|(.., tried)| *tried == Ok(true)) => "registered, with a flush".into(),
            None => "registered".into(),
        });
        let (name, outline) = (provider.name.clone(), &mut selector.outline);
        outline.warnings.extend(all.iter().find_map(|(_, warning, ..)| warning.clone()));
        outline.warnings.extend(all.iter().find_map(|(.., obstacle, _)| obstacle.clone()));
        outline.fabric = Some(FabricOutline {
            libfabric: provider.version.clone(),
            provider: name,
            rdma: all.iter().all(|(.., obstacle, _)| obstacle.is_none()),
            ordered: provider.is_ordered,
            max_message_bytes: self.message_bytes,
            gpu_memory,
            adapters: all.into_iter().map(|(adapters, ..)| adapters).collect(),
        });
        Ok(adapters)
    }
}

/// Whether the provider is asked to address GPU memory, or else why buffers there are staged. One that is asked
/// registers its own buffers with CUDA as it goes, perhaps while a kernel waits for it.
fn asks_for_gpu_memory(backend: Backend, config: &Config) -> Result<bool, String> {
    match backend {
        Backend::Cuda if !config.registers_gpu_memory => {
            Err("the fabric was not opened for registered buffers".into())
        }
        _ => Ok(backend == Backend::Cuda),
    }
}

/// `wanted` names the topology's net for each channel, when sending and when receiving. Without it, channels take the
/// adapters in turn, so that both ends of a channel are on the same rail.
fn choose(names: &[&str], wanted: Option<&[Vec<String>; 2]>) -> (Adapters, Option<String>) {
    let position = |name: &String| names.iter().position(|known| known == name).ok_or(name.clone());
    let found = wanted.map(|wanted| wanted.each_ref().map(|nets| nets.iter().map(position).collect()));
    let missing = match found {
        Some([Ok(sending), Ok(receiving)]) => {
            return (Adapters { sending: one_period(sending), receiving: one_period(receiving) }, None);
        }
        Some([Err(name), _] | [_, Err(name)]) => Some(name),
        None => None,
    };
    let warn = |name| {
        format!("the fabric lacks the topology's net {name}, so channels take {} in turn", names.join(", "))
    };
    (
        Adapters { sending: (0..names.len()).collect(), receiving: (0..names.len()).collect() },
        missing.map(warn),
    )
}

/// The shortest start of a list that gives all of it when repeated.
fn one_period(mut list: Vec<usize>) -> Vec<usize> {
    let repeats =
        |period: &usize| list.len().is_multiple_of(*period) && list[*period..] == list[..list.len() - period];
    list.truncate((1..list.len()).find(repeats).unwrap_or(list.len()));
    list
}

/// Whether zero-copy transfers in this device's memory need a flush, or else why there can be none.
fn try_gpu_memory(device: &Device, proxy: &Proxy, adapters: &Adapters) -> Result<Result<bool, String>> {
    let Some(gpu) = device.gpu() else { return Ok(Ok(false)) };
    let sample = Memory::on(device, 1 << 16)?;
    for &adapter in std::collections::BTreeSet::from_iter(adapters.sending.iter().chain(&adapters.receiving))
    {
        if let Some(obstacle) = proxy.gpu_memory_obstacle(&sample, adapter)? {
            return Ok(Err(obstacle));
        }
    }
    Ok(gpu.needs_rdma_flush().map_err(|cause| cause.to_string()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn channels_take_the_topologys_nets_or_say_that_they_cannot() {
        let nets = |text: &str| Vec::from_iter(text.split(' ').map(String::from));
        let (adapters, warning) = choose(&["a", "b", "c"], Some(&[nets("c a c a"), nets("b b a b")]));
        assert_eq!((adapters.sending, adapters.receiving, warning), (vec![2, 0], vec![1, 1, 0, 1], None));
        let (adapters, warning) = choose(&["a", "b"], Some(&[nets("a"), nets("z")]));
        assert_eq!((&adapters, None), (&choose(&["a", "b"], None).0, choose(&["a", "b"], None).1));
        assert_eq!(adapters.sending, [0, 1]);
        assert_eq!(warning.unwrap(), "the fabric lacks the topology's net z, so channels take a, b in turn");
    }

    #[test]
    fn gpu_memory_is_asked_for_only_where_buffers_are_registered() {
        let asks = |backend, registers_gpu_memory| {
            asks_for_gpu_memory(backend, &Config { registers_gpu_memory, ..Config::default() }).ok()
        };
        assert_eq!([asks(Backend::Cuda, true), asks(Backend::Cuda, false)], [Some(true), None]);
        assert_eq!([asks(Backend::Cpu, true), asks(Backend::Cpu, false)], [Some(false); 2]);
    }
}
