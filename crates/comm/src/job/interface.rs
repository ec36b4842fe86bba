//! The network interface on which a process listens, chosen as NCCL chooses the one for its sockets.

use std::net::IpAddr;

use collbench_core::collective::names::find;
use collbench_core::settings::{self, NameFilter, Settings};
use collbench_core::{Error, Result};
use serde::{Deserialize, Serialize};

/// A network interface.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Interface {
    /// Such as `eth0`.
    pub name: String,
    /// The one of its addresses that is used.
    pub address: IpAddr,
}

impl Interface {
    pub(crate) fn find(settings: &Settings) -> Result<Self> {
        let all =
            if_addrs::get_if_addrs().map_err(|cause| Error::failed("listing network interfaces", cause))?;
        // A link-local IPv6 address means nothing without the peer's own name for the link.
        let is_usable =
            |each: &if_addrs::Interface| each.is_oper_up() && (each.ip().is_ipv4() || !each.is_link_local());
        let usable =
            all.into_iter().filter(is_usable).map(|each| Self { address: each.ip(), name: each.name });
        Self::choose(usable.collect(), settings)
    }

    fn choose(mut usable: Vec<Self>, settings: &Settings) -> Result<Self> {
        let families = [(true, &["AF_INET"][..]), (false, &["AF_INET6"])];
        if let Some(is_ipv4) =
            settings.parsed(settings::SOCKET_FAMILY, |text| find("family", text, &families))?
        {
            usable.retain(|each| each.address.is_ipv4() == is_ipv4);
        }
        usable.sort_by_key(|each| each.address.is_ipv6());
        let first = |list: &str| {
            let filter = NameFilter::parse(list);
            usable.iter().find(|each| filter.admits(&each.name, None)).cloned()
        };
        let named = settings.parsed(settings::SOCKET_IFNAME, |list| {
            let names = Vec::from_iter(usable.iter().map(|each| each.name.as_str())).join(", ");
            first(list)
                .ok_or_else(|| Error::Invalid(format!("`{list}` matches no interface that is up ({names})")))
        })?;
        named
            .or_else(|| NameFilter::DEFAULT_INTERFACES.into_iter().find_map(first))
            .ok_or_else(|| Error::Unsupported("no network interface is up".into()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn choice(names: &str, pairs: &[(&str, &str)]) -> Result<String> {
        let interface = |name: &str| {
            let address = if name.ends_with('6') { "fd00::1" } else { "10.0.0.1" };
            Interface { name: name.into(), address: address.parse().unwrap() }
        };
        Interface::choose(names.split(' ').map(interface).collect(), &Settings::of(pairs)).map(|it| it.name)
    }

    #[test]
    fn infiniband_comes_first_and_loopback_late() {
        assert_eq!(choice("lo docker0 eth0 ib0", &[]).unwrap(), "ib0");
        assert_eq!(choice("lo docker0 eth6 eth0", &[]).unwrap(), "eth0");
        assert_eq!(choice("lo", &[]).unwrap(), "lo");
    }

    #[test]
    fn the_settings_are_followed_or_refused() {
        let named = |list| choice("lo eth10 eth1 ib0", &[(settings::SOCKET_IFNAME, list)]);
        assert_eq!(["eth1", "=eth1", "^lo,eth"].map(|list| named(list).unwrap()), ["eth10", "eth1", "ib0"]);
        assert_eq!(
            named("bond").unwrap_err().to_string(),
            "NCCL_SOCKET_IFNAME: `bond` matches no interface that is up (lo, eth10, eth1, ib0)"
        );
        assert_eq!(choice("eth0 eth6", &[(settings::SOCKET_FAMILY, "AF_INET6")]).unwrap(), "eth6");
    }
}
