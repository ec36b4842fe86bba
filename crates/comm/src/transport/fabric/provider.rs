//! Chooses a provider and its adapters from what libfabric has on this host.

use std::net::IpAddr;

use collbench_core::settings::{self, NameFilter, Settings};
use collbench_core::{Error, Result};
use collbench_schedule::MAX_MESSAGE_BYTES;
use collbench_topology::Adapter;

use super::abi;
use super::endpoint::Endpoint;
use super::library::{Entry, Library, Requirements};

/// libfabric's variable that names the providers to use.
pub const PROVIDER_VARIABLE: &str = "FI_PROVIDER";
const EFA: &str = "efa";
/// The providers whose adapters can write to remote memory themselves.
const RDMA_PROVIDERS: [&str; 7] = ["verbs", EFA, "cxi", "opx", "psm2", "psm", "gni"];
/// This layer imitates RDMA with datagrams and copies. It is all that verbs offers for a port with no IP address.
const DATAGRAM_LAYER: &str = "ofi_rxd";
/// What providers add to an adapter's name.
const DOMAIN_ENDINGS: [&str; 4] = ["-rdm", "-dgrm", "-dgram", "-xrc"];

/// One provider, and the adapters of it that the settings admit.
pub struct Provider {
    /// That of libfabric.
    pub(crate) version: String,
    /// With its layers, such as `verbs;ofi_rxm`.
    pub name: String,
    /// Why its adapters do not write to remote memory themselves, if they do not.
    pub rdma_obstacle: Option<String>,
    /// Whether a message never overtakes an earlier write.
    pub(crate) is_ordered: bool,
    pub(crate) has_gpu_memory: bool,
    pub(crate) message_bytes: u64,
    /// There is one at least.
    pub adapters: Vec<Adapter>,
    /// One for each adapter.
    pub(super) entries: Vec<Entry>,
}

/// What a [`Provider`] is chosen for.
#[derive(Clone, Copy)]
pub struct ProviderQuery<'a> {
    pub settings: &'a Settings,
    /// Stands in for `FI_PROVIDER`.
    pub provider: Option<&'a str>,
    /// Where the job listens, which binds a provider that runs on sockets. `None` takes any address.
    pub address: Option<IpAddr>,
    pub gpu_memory: bool,
}

/// What the choice needs to know of an entry.
#[derive(Clone)]
struct Candidate {
    name: String,
    port: Option<u32>,
    address: Option<IpAddr>,
}

impl Provider {
    /// The one that [`Transport::Fabric`](collbench_core::collective::Transport::Fabric) would use on this host.
    pub fn detect(settings: &Settings) -> Result<Self> {
        Self::find(ProviderQuery { settings, provider: None, address: None, gpu_memory: false })
    }

    pub(crate) fn find(query: ProviderQuery) -> Result<Self> {
        let library = Library::get()?;
        let named = query.provider.map(String::from).or(std::env::var(PROVIDER_VARIABLE).ok());
        let mut entries =
            library.entries(Requirements { provider: query.provider, ..Requirements::default() })?;
        let providers = Vec::from_iter(entries.iter().map(Entry::provider));
        let provider = choose_provider(&providers, named.as_deref().filter(|name| !name.trim().is_empty()))?;
        let is_rdma = is_rdma(provider);
        let rdma_obstacle = match entries.iter().find(|entry| entry.provider() == provider) {
            _ if !is_rdma => Some(format!("libfabric's provider {provider} is not RDMA")),
            Some(entry) if provider == EFA => efa_obstacle(entry)?,
            _ => None,
        };

        // Each capability is asked for apart, lest it favour a slower provider. Others reach a GPU's memory only by copying.
        let mut requirements = Requirements { provider: Some(provider), ..Requirements::default() };
        for (ordered, gpu_memory) in [(false, query.gpu_memory && rdma_obstacle.is_none()), (true, false)] {
            let more =
                Requirements { ordered, gpu_memory: gpu_memory || requirements.gpu_memory, ..requirements };
            let mut granted = library.entries(more)?;
            granted.retain(|entry| entry.provider() == provider);
            if !granted.is_empty() {
                (requirements, entries) = (more, granted);
            }
        }
        if let Some(address) = query.address.filter(|_| !is_rdma) {
            // libfabric 2 lists loopback only when it is asked for that address.
            entries.extend(library.entries(Requirements { source: Some(address), ..requirements })?);
        }
        let is_down =
            |entry: &Entry| is_rdma && entry.link().is_some_and(|link| link.state == abi::FI_LINK_DOWN);
        entries.retain(|entry| entry.provider() == provider && !is_down(entry));
        let candidates = Vec::from_iter(entries.iter().map(Candidate::of));
        let mut entries = Vec::from_iter(entries.into_iter().map(Some));
        let chosen = choose_adapters(&candidates, provider, query)?;
        let entries = Vec::from_iter(chosen.iter().filter_map(|&at| entries[at].take()));
        let describe = |(&at, entry): (&usize, &Entry)| Adapter {
            name: candidates[at].name.clone(),
            bus_id: entry.bus_id(),
            mbit_s: entry.link().map(|link| (link.speed / 1_000_000) as u32).filter(|&speed| speed > 0),
        };
        Ok(Self {
            version: library.version(),
            name: provider.into(),
            rdma_obstacle,
            is_ordered: requirements.ordered,
            has_gpu_memory: requirements.gpu_memory,
            message_bytes: entries.iter().map(Entry::message_bytes).fold(MAX_MESSAGE_BYTES, u64::min),
            adapters: chosen.iter().zip(&entries).map(describe).collect(),
            entries,
        })
    }
}

/// EFA's provider imitates writes with messages where the adapter or its own settings allow no others.
fn efa_obstacle(entry: &Entry) -> Result<Option<String>> {
    let mut endpoint = Endpoint::open(entry, 1, false)
        .map_err(|cause| Error::failed(format!("opening {}", entry.domain_name()), cause))?;
    let obstacle = "libfabric's provider efa only emulates RDMA writes here. Real ones need an adapter that has them, \
                    libfabric 1.18, and FI_EFA_USE_DEVICE_RDMA not to be 0";
    Ok((!endpoint.has_efa_writes()).then(|| obstacle.into()))
}

fn is_rdma(provider: &str) -> bool {
    let mut layers = provider.split(';');
    layers.next().is_some_and(|core| RDMA_PROVIDERS.contains(&core))
        && layers.all(|layer| layer != DATAGRAM_LAYER)
}

/// Anything short of RDMA must be asked for by name.
fn choose_provider<'a>(providers: &'a [String], named: Option<&str>) -> Result<&'a str> {
    let is_asked_for = |provider: &&String| {
        let names = named.filter(|names| !names.starts_with('^'));
        names.is_some_and(|names| {
            !provider.contains(DATAGRAM_LAYER) || names.contains("rxd") || names.contains("udp")
        })
    };
    let chosen = providers.iter().find(|provider| is_rdma(provider)).or(providers.iter().find(is_asked_for));
    let cause = match named {
        _ if providers.iter().any(|provider| provider.starts_with("verbs")) => {
            "libfabric's verbs provider offers only datagrams. Give the adapter's interface an IP address"
                .into()
        }
        Some(names) => format!("{PROVIDER_VARIABLE}={names} leaves no provider that works on this host"),
        None => {
            format!("libfabric finds no RDMA adapter. To try it over sockets, set {PROVIDER_VARIABLE}=tcp")
        }
    };
    chosen.map(String::as_str).ok_or(Error::Unsupported(cause))
}

/// The position of one candidate for each adapter, in the order of their names.
fn choose_adapters(candidates: &[Candidate], provider: &str, query: ProviderQuery) -> Result<Vec<usize>> {
    let is_rdma = is_rdma(provider);
    let setting = if is_rdma { settings::IB_HCA } else { settings::SOCKET_IFNAME };
    let filter = query.settings.parsed(setting, |text| Ok(NameFilter::parse(text)))?;
    let is_admitted = |&Candidate { ref name, port, address }: &Candidate| {
        let is_named = filter.as_ref().map(|filter| filter.admits(name, port));
        match address.zip(query.address).filter(|_| !is_rdma) {
            Some((own, job)) if own == job => true,
            Some((own, job)) => is_named == Some(true) && !job.is_loopback() && reaches_alike(own, job),
            None => is_named.unwrap_or(true),
        }
    };
    let mut chosen = Vec::from_iter((0..candidates.len()).filter(|&at| is_admitted(&candidates[at])));
    // Peers must have addresses of one family, and the likeliest is IPv4.
    let family = |&at: &usize| candidates[at].address.map_or(2, |address| u8::from(address.is_ipv6()));
    let best = chosen.iter().map(family).min();
    chosen.retain(|at| Some(family(at)) == best);
    chosen.sort_by_key(|&at| (candidates[at].name.len(), &candidates[at].name));
    chosen.dedup_by_key(|&mut at| &candidates[at].name);
    if !chosen.is_empty() {
        return Ok(chosen);
    }
    let names = std::collections::BTreeSet::from_iter(candidates.iter().map(|each| each.name.as_str()));
    let names = Vec::from_iter(names).join(", ");
    Err(match query.address.filter(|_| !is_rdma) {
        _ if candidates.is_empty() => Error::Unsupported(format!("no adapter of {provider} has its link up")),
        Some(job) => Error::Unsupported(format!("{provider} has no endpoint at {job}, but only on {names}")),
        None => query.settings.blame(setting, format!("it admits no adapter of {provider} ({names})")),
    })
}

fn reaches_alike(own: IpAddr, job: IpAddr) -> bool {
    let is_link_local = matches!(own, IpAddr::V6(address) if address.is_unicast_link_local());
    own.is_ipv4() == job.is_ipv4() && !own.is_loopback() && !is_link_local
}

impl Candidate {
    fn of(entry: &Entry) -> Self {
        let (domain, address) = (entry.domain_name(), entry.ip_address());
        let name = DOMAIN_ENDINGS.iter().find_map(|ending| domain.strip_suffix(ending)).unwrap_or(&domain);
        Self { name: name.into(), port: address.and_then(port_with), address }
    }
}

/// The number, on its card, of the port whose interface has this address.
fn port_with(address: IpAddr) -> Option<u32> {
    let interface = if_addrs::get_if_addrs().ok()?.into_iter().find(|each| each.ip() == address)?;
    let text = std::fs::read_to_string(format!("/sys/class/net/{}/dev_port", interface.name)).ok()?;
    text.trim().parse::<u32>().ok().map(|from_zero| from_zero + 1)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nothing_short_of_rdma_is_chosen_unless_it_is_named() {
        let choice = |offered: &str, named| {
            let providers = Vec::from_iter(offered.split_whitespace().map(String::from));
            choose_provider(&providers, named).map_or_else(|error| error.to_string(), String::from)
        };
        assert_eq!(choice("verbs;ofi_rxd tcp;ofi_rxm efa", None), "efa");
        assert_eq!(choice("tcp;ofi_rxm", Some("tcp")), "tcp;ofi_rxm");
        assert_eq!(choice("verbs;ofi_rxd", Some("verbs;ofi_rxd")), "verbs;ofi_rxd");
        assert!(choice("tcp;ofi_rxm", None).contains("no RDMA adapter"));
        assert!(choice("tcp;ofi_rxm", Some("^udp")).contains("leaves no provider"));
        assert!(choice("verbs;ofi_rxd", Some("verbs")).contains("an IP address"));
        assert!(choice("", Some("cxi")).starts_with("FI_PROVIDER=cxi leaves no provider"));
    }

    /// Candidates and the result are lists of `name:port@address`.
    fn choice(offered: &str, provider: &str, job: &str, pairs: &[(&str, &str)]) -> String {
        let candidate = |text: &str| {
            let ((name, port), address) = text
                .split_once('@')
                .map(|(place, address)| (place.split_once(':').unwrap(), address))
                .unwrap();
            Candidate { name: name.into(), port: port.parse().ok(), address: address.parse().ok() }
        };
        let (words, settings) = (Vec::from_iter(offered.split(' ')), &Settings::of(pairs));
        let query = ProviderQuery { settings, provider: None, address: job.parse().ok(), gpu_memory: false };
        match choose_adapters(&Vec::from_iter(words.iter().copied().map(candidate)), provider, query) {
            Ok(chosen) => Vec::from_iter(chosen.into_iter().map(|at| words[at])).join(" "),
            Err(error) => error.to_string(),
        }
    }

    #[test]
    fn rdma_adapters_follow_nccl_ib_hca() {
        let offered = "mlx5_10:1@10.0.3.1 mlx5_2:1@fe80::1 mlx5_2:1@10.0.1.1 mlx5_2:2@10.0.2.1 mlx5_2:@";
        let named = |list| choice(offered, "verbs;ofi_rxm", "127.0.0.1", &[(settings::IB_HCA, list)]);
        assert_eq!(named("mlx5"), "mlx5_2:1@10.0.1.1 mlx5_10:1@10.0.3.1");
        assert_eq!(named("=mlx5_2:2"), "mlx5_2:2@10.0.2.1");
        assert_eq!(named("^mlx5_2"), "mlx5_10:1@10.0.3.1");
        assert_eq!(named("efa"), "NCCL_IB_HCA: it admits no adapter of verbs;ofi_rxm (mlx5_10, mlx5_2)");
    }

    #[test]
    fn a_provider_on_sockets_listens_where_the_job_does() {
        let offered = "eth0:1@10.0.0.1 eth1:1@fe80::1 eth1:1@10.0.1.1 lo:1@127.0.0.1";
        let both = [(settings::SOCKET_IFNAME, "eth")];
        assert_eq!(choice(offered, "tcp", "127.0.0.1", &both), "lo:1@127.0.0.1");
        assert_eq!(choice(offered, "tcp", "10.0.1.1", &[]), "eth1:1@10.0.1.1");
        assert_eq!(choice(offered, "tcp", "10.0.0.1", &both), "eth0:1@10.0.0.1 eth1:1@10.0.1.1");
        assert_eq!(
            choice(offered, "tcp", "10.9.9.9", &[]),
            "tcp has no endpoint at 10.9.9.9, but only on eth0, eth1, lo"
        );
    }
}
