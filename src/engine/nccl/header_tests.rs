//! Our declarations against `nccl.h` and the library in NVIDIA's wheel, whose `nvidia/nccl` folder
//! `COLLBENCH_NCCL` names. The wheel has no headers for the plugins.

use std::mem::offset_of;
use std::path::PathBuf;
use std::process::Command;

use collbench_core::collective::{DataType, ReduceOp};

use super::abi::{self, CallConfig, Config, UniqueId};
use super::{Api, Library, Version};

fn wheel() -> PathBuf {
    std::env::var_os("COLLBENCH_NCCL").expect("COLLBENCH_NCCL is not set").into()
}

/// What each C expression comes to.
fn evaluate(expressions: &[String]) -> Vec<i64> {
    let folder = tempfile::tempdir().unwrap();
    let write = |name: &str, text: &str| std::fs::write(folder.path().join(name), text).unwrap();
    write("cuda_runtime.h", "#include <stddef.h>\ntypedef void *cudaStream_t, *cudaEvent_t;\n");
    write("cuda_fp16.h", "");
    let prints: String =
        expressions.iter().map(|each| format!("printf(\"%lld\\n\", (long long)({each}));\n")).collect();
    write("main.c", &format!("#include <stdio.h>\n#include <nccl.h>\nint main(void) {{\n{prints}}}\n"));
    let mut compiler = Command::new("cc");
    compiler.current_dir(&folder).args(["main.c", "-o", "main", "-I.", "-I"]).arg(wheel().join("include"));
    assert!(compiler.status().unwrap().success());
    let output = Command::new(folder.path().join("main")).output().unwrap();
    String::from_utf8(output.stdout).unwrap().lines().map(|line| line.parse().unwrap()).collect()
}

#[test]
#[ignore = "needs NVIDIA's wheel"]
fn real_header_has_our_layouts_and_numbers() {
    let offsets = [
        ("size", offset_of!(Config, size)),
        ("magic", offset_of!(Config, magic)),
        ("version", offset_of!(Config, version)),
        ("blocking", offset_of!(Config, blocking)),
        ("cgaClusterSize", offset_of!(Config, cga_cluster_size)),
        ("minCTAs", offset_of!(Config, min_ctas)),
        ("maxCTAs", offset_of!(Config, max_ctas)),
        ("netName", offset_of!(Config, net_name)),
        ("splitShare", offset_of!(Config, split_share)),
        ("trafficClass", offset_of!(Config, traffic_class)),
        ("commName", offset_of!(Config, comm_name)),
        ("collnetEnable", offset_of!(Config, collnet_enable)),
        ("CTAPolicy", offset_of!(Config, cta_policy)),
        ("shrinkShare", offset_of!(Config, shrink_share)),
        ("nvlsCTAs", offset_of!(Config, nvls_ctas)),
        ("nChannelsPerNetPeer", offset_of!(Config, channels_per_net_peer)),
        ("nvlinkCentricSched", offset_of!(Config, nvlink_centric_sched)),
        // The first field that we leave to NCCL. Padding of ours must not reach into it.
        ("graphUsageMode", size_of::<Config>()),
    ];
    let mut ours: Vec<(String, i64)> =
        offsets.map(|(field, offset)| (format!("offsetof(ncclConfig_t, {field})"), offset as i64)).into();
    let call_offsets = [
        ("size", offset_of!(CallConfig, size)),
        ("magic", offset_of!(CallConfig, magic)),
        ("version", offset_of!(CallConfig, version)),
        ("ext", offset_of!(CallConfig, extensions)),
        ("minCTAs", offset_of!(CallConfig, min_ctas)),
        ("maxCTAs", offset_of!(CallConfig, max_ctas)),
        ("nvlsCTAs", offset_of!(CallConfig, nvls_ctas)),
        ("cgaClusterSize", offset_of!(CallConfig, cga_cluster_size)),
        ("algSelection", offset_of!(CallConfig, algorithms)),
        ("forceAlgSelection", offset_of!(CallConfig, forces_algorithms)),
        ("CTAPolicy", offset_of!(CallConfig, cta_policy)),
        ("userProfilerTag", offset_of!(CallConfig, profiler_tag)),
        ("launchCompletionEvent", size_of::<CallConfig>()),
    ];
    ours.extend(
        call_offsets.map(|(field, offset)| (format!("offsetof(ncclCollConfig_t, {field})"), offset as i64)),
    );
    let constants = [
        ("sizeof(ncclUniqueId)", size_of::<UniqueId>() as i64),
        ("NCCL_API_MAGIC", Config::new(Version::OLDEST).magic.into()),
        ("NCCL_CONFIG_UNDEF_INT", abi::UNSET.into()),
        ("NCCL_WIN_COLL_SYMMETRIC", abi::WINDOW_SYMMETRIC.into()),
        ("NCCL_VERSION_CODE", Library::at(&wheel()).unwrap().version.code().into()),
        ("ncclSuccess", abi::SUCCESS.into()),
        ("ncclInProgress", abi::IN_PROGRESS.into()),
        ("ncclScalarHostImmediate", abi::SCALAR_ON_HOST.into()),
    ];
    ours.extend(constants.map(|(name, value)| (name.into(), value)));
    let types = "Int8 Uint8 Int32 Uint32 Int64 Uint64 Float16 Float32 Float64 Bfloat16 Float8e4m3 Float8e5m2";
    for name in types.split(' ') {
        ours.push((format!("nccl{name}"), abi::data_type(name.parse::<DataType>().unwrap()).into()));
    }
    for name in ["Sum", "Prod", "Max", "Min", "Avg"] {
        ours.push((format!("nccl{name}"), abi::reduce_op(name.parse::<ReduceOp>().unwrap()).unwrap().into()));
    }
    let expressions: Vec<String> = ours.iter().map(|(expression, _)| expression.clone()).collect();
    assert_eq!(ours, Vec::from_iter(expressions.iter().cloned().zip(evaluate(&expressions))));
}

#[test]
#[ignore = "needs NVIDIA's wheel"]
fn real_header_has_our_signatures() {
    let header = std::fs::read_to_string(wheel().join("include/nccl.h")).unwrap();
    let header = header.split_whitespace().collect::<Vec<_>>().join(" ");
    let kind = |argument: &str| match argument {
        _ if ["*", "Raw", "ncclComm_t", "cudaStream_t"].iter().any(|sign| argument.contains(sign)) => {
            "pointer"
        }
        _ if argument.contains("size_t") || argument == "usize" => "size",
        _ if argument.contains("UniqueId") => "id",
        _ => "int",
    };
    for (name, ours) in Api::SIGNATURES {
        let (_, declaration) = header.split_once(&format!("ncclResult_t {name}(")).expect(name);
        let theirs =
            declaration.split(')').next().unwrap().split(',').filter(|each| !matches!(*each, "" | "void"));
        assert_eq!(
            Vec::from_iter(ours.iter().copied().map(kind)),
            Vec::from_iter(theirs.map(kind)),
            "{name}"
        );
    }
}

#[test]
#[ignore = "needs NVIDIA's wheel"]
fn real_library_loads_and_explains_its_errors() {
    let api = Api::open(&Library::at(&wheel()).unwrap().path).unwrap();
    assert!(api.register_window.is_some() && api.all_to_all.is_some() && !api.library.runs_on_host);
    assert!(
        api.all_reduce_with.is_some() && api.all_gather_with.is_some() && api.reduce_scatter_with.is_some()
    );
    assert!(api.broadcast_with.is_some() && api.reduce_with.is_some());
    // SAFETY: NCCL refuses a null communicator, and needs no GPU for that.
    let refusal =
        api.check("answer", unsafe { (api.async_error)(std::ptr::null_mut(), &mut 0) }).unwrap_err();
    let message = refusal.to_string();
    assert!(message.contains("invalid argument") && message.contains("comm argument is NULL"), "{message}");
}
