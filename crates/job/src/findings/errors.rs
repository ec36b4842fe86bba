//! The first error in a job's logs, with its usual cause. One failure makes every peer warn.

use std::collections::HashSet;

use collbench_core::collective::distinct;
use collbench_records::Warning;
use collbench_run::redact_text;

use super::{Logged, who};

/// A warning that has any of the `signs`, in lower case.
struct Known {
    signs: &'static [&'static str],
    origin: Origin,
    advice: &'static str,
}

/// Where the fault behind a warning usually lies.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Origin {
    Here,
    /// A peer does not answer: the network has failed, or that peer has.
    NetworkOrPeer,
    Peer,
}

const fn cause(signs: &'static [&'static str], advice: &'static str) -> Known {
    Known { signs, origin: Origin::Here, advice }
}

const fn no_answer(signs: &'static [&'static str], advice: &'static str) -> Known {
    Known { signs, origin: Origin::NetworkOrPeer, advice }
}

const fn consequence(signs: &'static [&'static str], advice: &'static str) -> Known {
    Known { signs, origin: Origin::Peer, advice }
}

/// The first that matches counts.
const KNOWN: [Known; 25] = [
    no_answer(
        &["retry_exc_err(12)", "status=12 ", "with error 12,"],
        "A peer stopped answering over RDMA: it died, or a link or route is bad. Check that peer's log and both ports' counters, \
         run `collbench sweep --split pairs`, and on a large fabric raise NCCL_IB_TIMEOUT.",
    ),
    cause(
        &["loc_prot_err", "status=4 ", "with error 4,"],
        "PCIe ACS or the IOMMU usually breaks GPUDirect like this. Turn ACS off. NCCL_NET_GDR_LEVEL=LOC confirms it.",
    ),
    consequence(
        &["wr_flush_err", "status=5 ", "with error 5,", "got cqe with error"],
        "This follows an earlier RDMA error. Read the peer's log, and both nodes' dmesg.",
    ),
    cause(&["got completion"], "An RDMA transfer failed. Check both ports' counters and both nodes' dmesg."),
    cause(
        &["async fatal event", "port error", "got async"],
        "A port or an adapter failed. Check it with ibstat and dmesg, and its cable.",
    ),
    cause(
        &["ibv_reg_mr", "ibv_create_qp", "ibv_create_cq"],
        "The limit on locked memory is usually too low. Set `ulimit -l unlimited`, or in Docker `--ulimit memlock=-1`.",
    ),
    cause(
        &["ibv_modify_qp"],
        "The two adapters cannot reach each other. Check NCCL_IB_GID_INDEX, and limit NCCL_IB_HCA to adapters on one fabric.",
    ),
    cause(
        &["no socket interface found", "no usable listening interface", "no interface found"],
        "NCCL_SOCKET_IFNAME matches no interface that is up. Compare it with `ip addr` on that node.",
    ),
    no_answer(
        &["socketstartconnect", "socketpollconnect", "exceeded error retry count", "connect to "],
        "A peer cannot be reached: NCCL chose a wrong interface, a firewall is in the way, or the peer died. Set \
         NCCL_SOCKET_IFNAME to the cluster's interface.",
    ),
    consequence(
        &[
            "connection closed by remote peer",
            "connection reset by peer",
            "broken pipe",
            "could not receive type from",
            "error encountered progressing operation",
        ],
        "Another rank died first. Read that host's output, and look for an out-of-memory kill in its dmesg.",
    ),
    cause(
        &["message truncated", "collective mismatch"],
        "Ranks differ in a call's size, or in settings such as NCCL_ALGO and NCCL_PROTO. Make them the same.",
    ),
    cause(
        &["shared memory segment", "failed to extend", "posix_fallocate"],
        "/dev/shm is usually too small. Give a container `--shm-size=1g` or more, or in Kubernetes an emptyDir in memory.",
    ),
    cause(
        &["failed to bind nvlink sharp"],
        "The Fabric Manager or an NVSwitch is at fault. Restart nvidia-fabricmanager and reset the GPUs. NCCL_NVLS_ENABLE=0 avoids it.",
    ),
    cause(
        &["out of memory", "failed to cuda calloc", "failed to cuda malloc"],
        "The GPU's memory is full. Leave NCCL some, with a smaller batch or fewer communicators.",
    ),
    cause(
        &["driver version is insufficient", "system has unsupported display driver"],
        "The driver is too old for this build of NCCL. Update it, or use an NCCL built for an older CUDA.",
    ),
    cause(
        &["uncorrectable"],
        "A GPU or an NVLink has failed. Look for an Xid in that node's dmesg, and drain the node.",
    ),
    cause(
        &["invalid device ordinal"],
        "The process asked for a GPU that it does not see. Compare the ranks on a node with its GPUs and CUDA_VISIBLE_DEVICES.",
    ),
    cause(
        &["system not yet initialized"],
        "The Fabric Manager is usually not running, or not of the driver's version. Check `systemctl status nvidia-fabricmanager`.",
    ),
    cause(
        &["cuda failure"],
        "An earlier kernel usually faulted, or the GPU did. Look for an Xid in that node's dmesg, and rerun with CUDA_LAUNCH_BLOCKING=1.",
    ),
    cause(
        &["duplicate gpu detected", "multiple ranks are using the same gpu"],
        "Two ranks have one GPU. Set each rank's device before NCCL starts, as with torch.cuda.set_device(LOCAL_RANK).",
    ),
    cause(
        &["mismatched nccl version"],
        "The nodes have different installations. Give all the same container or libnccl.",
    ),
    cause(&["algorithm/protocol"], "NCCL_ALGO or NCCL_PROTO leaves no way to run this call. Remove them."),
    cause(
        &["p2p is disabled between nvlink"],
        "An NVLink is probably faulty. Check `nvidia-smi nvlink -s`, and drain the node.",
    ),
    cause(
        &["failed to initialize any net plugin", "error: network "],
        "The network that NCCL_NET names did not start. Check its plugin and adapters, or remove the variable.",
    ),
    consequence(
        &["watchdog caught"],
        "The call waited for a rank that never came. Flight Recorder's dumps name it: set TORCH_FR_BUFFER_SIZE=2000.",
    ),
];

/// NCCL warns of these while it looks for what a machine has, when an adapter recovers, or as a process exits.
const HARMLESS: [&str; 12] = [
    "lib wrapper not initialized",
    "requires gdrcopy",
    "failed to initialize any gin",
    "failed to open lib",
    "could not find real path",
    "ibv_get_device_list",
    "initialization failed",
    "port active",
    "client reregistration",
    "gid table change",
    "driver shutting down",
    "accept failed resource temporarily unavailable",
];

/// A warning that is an error, and what is known of it.
type Error<'l, 'a> = (&'l Logged<'a>, &'l Warning, Option<&'static Known>);

pub fn first(logs: &[Logged]) -> Option<String> {
    let warnings =
        || logs.iter().flat_map(|log| log.setup.warnings.iter().map(move |warning| (log, warning)));
    // The last line of a log that was cut off may be the start of a harmless one.
    let harmless = distinct(warnings().filter(|(_, it)| is_harmless(it)).map(|(_, it)| it.text.as_str()));
    let whole = warnings().filter(|(_, it)| !harmless.iter().any(|text| text.starts_with(&it.text)));
    let errors = Vec::from_iter(whole.filter_map(|(log, warning)| Some((log, warning, judge(warning)?))));
    let &(log, warning, known) = likeliest_cause(&errors)?;
    let whose = if warning.is_own { format!(" in {}", who([log.record])) } else { String::new() };
    let with_errors = errors.iter().filter(|(_, it, _)| it.is_own).map(|(log, ..)| process(log));
    let others = distinct(with_errors).len() - usize::from(warning.is_own);
    let others = (others > 0).then(|| {
        format!(
            " Errors of {others} other {} may follow from it.",
            if others == 1 { "process" } else { "processes" }
        )
    });
    Some(format!(
        "The first error is{whose} at {}:{}: \"{}\".{}{}",
        log.record.path.display(),
        warning.line,
        redact_text(&warning.text),
        known.map_or(String::new(), |it| format!(" {}", it.advice)),
        others.unwrap_or_default()
    ))
}

/// Hosts' clocks differ, and count whole seconds, so a likely cause goes before an earlier consequence.
fn likeliest_cause<'e, 'l, 'a>(errors: &'e [Error<'l, 'a>]) -> Option<&'e Error<'l, 'a>> {
    let has_one_file = errors.iter().all(|error| error.0.record.path == errors[0].0.record.path);
    let order = |&&(log, warning, known): &&Error<'l, 'a>| {
        let origin = known.map(|it| it.origin);
        let doubt = origin.map_or(1, |origin| if origin == Origin::Peer { 2 } else { 0 });
        // Without times, the lines of one file are in order.
        let origin = origin.filter(|_| warning.time.is_some() || !has_one_file);
        (doubt, warning.time.is_none(), &warning.time, origin, &log.record.path, warning.line)
    };
    let first @ (_, warning, known) = errors.iter().min_by_key(order)?;
    if known.is_none_or(|it| it.origin != Origin::NetworkOrPeer) {
        return Some(first);
    }
    // A peer that died has said something of its own, and has not missed the others.
    let missing_peers = errors.iter().filter(|error| error.2.is_some_and(|it| it.origin != Origin::Here));
    let survivors = HashSet::<_>::from_iter(missing_peers.map(|(log, ..)| process(log)));
    let is_survivors = |error: &&Error| survivors.contains(&process(error.0));
    let common = HashSet::<_>::from_iter(errors.iter().filter(is_survivors).map(|error| &error.1.text));
    let is_of_dead_peer = |error @ (_, own, known): &&Error| {
        own.is_own && known.is_none() && !is_survivors(error) && !common.contains(&own.text)
    };
    let is_earlier = |error: &&Error| error.1.time.is_some() && error.1.time <= warning.time;
    errors.iter().filter(is_of_dead_peer).filter(is_earlier).min_by_key(order).or(Some(first))
}

fn process<'l>(log: &'l Logged) -> (&'l Option<String>, Option<u32>) {
    (&log.record.host, log.setup.pid)
}

fn has_any(warning: &Warning, signs: &[&str]) -> bool {
    let text = warning.text.to_ascii_lowercase();
    signs.iter().any(|sign| text.contains(sign))
}

fn is_harmless(warning: &Warning) -> bool {
    has_any(warning, &HARMLESS)
}

/// `None` if it is no error, and otherwise what is known of it.
fn judge(warning: &Warning) -> Option<Option<&'static Known>> {
    let known = KNOWN.iter().find(|known| has_any(warning, known.signs));
    let is_passing = has_any(warning, &["non-fatal"]) || warning.was_survived;
    (!is_harmless(warning) && (known.is_some() || !is_passing)).then_some(known)
}
