//! Built-in algorithms written as files, and files drawn.

use collbench_core::collective::{Algorithm, Collective, Placement, Protocol};
use collbench_core::settings::xml;

use super::schedules::assert_schedules_hold;
use super::{ALL_PAIRS, load, source};
use crate::msccl::draw::draw_source;
use crate::msccl::{Dialect, Export};

pub fn request(collective: Collective, algorithm: Algorithm, ranks: u32) -> Export {
    let (protocol, dialect) = (Protocol::Simple, Dialect::Rccl);
    Export {
        collective,
        algorithm,
        ranks,
        nodes: 1,
        channels: 1,
        protocol,
        root: ranks / 2,
        placement: None,
        dialect,
    }
}

/// Every pair of a collective and an algorithm that the format can hold.
pub fn exportable() -> Vec<(Collective, Algorithm)> {
    let pairs = Collective::ALL
        .iter()
        .flat_map(|&collective| Algorithm::NATIVE.iter().map(move |&each| (collective, each)));
    let holds = |&(collective, algorithm): &(Collective, Algorithm)| {
        algorithm.refusal(collective, None, 1).is_none()
            && !matches!(collective, Collective::SendRecv | Collective::AllToAllV)
    };
    pairs.filter(holds).collect()
}

#[test]
fn exports_load_without_warnings() {
    assert!(exportable().len() >= 14);
    for (collective, algorithm) in exportable() {
        for (ranks, nodes, channels, placement) in [
            (1, 1, 1, None),
            (2, 1, 2, None),
            (3, 3, 1, Some(Placement::In)),
            (6, 3, 2, Some(Placement::Out)),
            (8, 1, 3, None),
            (13, 5, 2, None),
            (16, 16, 2, None),
        ] {
            let export = Export { nodes, channels, placement, ..request(collective, algorithm, ranks) };
            let (text, report) = export.write().unwrap_or_else(|error| panic!("{export:?}: {error}"));
            assert_eq!(report.warnings, [], "{export:?}");
            let file = load(&text);
            assert_eq!((file.collective(), file.ranks(), file.channels()), (collective, ranks, channels));
            assert_eq!(file.root(), collective.has_root().then_some(export.root), "{export:?}");
            if ranks == 6 {
                assert_schedules_hold(&file);
            }
        }
    }
}

#[test]
fn an_exported_ring_is_one_block_of_fused_steps() {
    let (text, _) = request(Collective::AllReduce, Algorithm::Ring, 3).write().unwrap();
    let types: Vec<&str> = text.split("type=\"").skip(1).filter_map(|rest| rest.split('"').next()).collect();
    assert_eq!((text.matches("<tb").count(), types), (3, ["s", "rrs", "rrcs", "rcs", "r"].repeat(3)));
}

#[test]
fn what_cannot_be_exported_says_why() {
    for (export, cause) in [
        (request(Collective::AllReduce, Algorithm::CollNetChain, 4), "switch"),
        (request(Collective::AllToAllV, Algorithm::Direct, 4), "differ in size"),
        (request(Collective::AllGather, Algorithm::Tree, 4), "tree has no allgather"),
        (request(Collective::AllReduce, Algorithm::Ring, 0), "--ranks"),
        (request(Collective::AllReduce, Algorithm::Ring, u32::MAX), "at most"),
        (Export { root: 4, ..request(Collective::Reduce, Algorithm::Ring, 4) }, "--root"),
    ] {
        let message = export.write().unwrap_err().to_string();
        assert!(message.contains(cause), "{message}");
    }
}

/// How many boxes of steps a drawing has, and how many of them have the style `mark`.
fn boxes(text: &str, gpus: &[u32], mark: &str) -> (usize, usize) {
    let svg = draw_source(source(text), gpus).unwrap().svg.unwrap();
    let (mut steps, mut marked) = (0, 0);
    let outcome = xml::walk(&svg, |element| {
        if (element.name, element.depth) == ("rect", 2) {
            steps += 1;
            marked += usize::from(element.get("class").unwrap().ends_with(mark));
        }
        true
    });
    assert!(outcome.is_ok());
    (steps, marked)
}

#[test]
fn drawings_mark_the_critical_path_or_the_fault() {
    let (ring, _) = request(Collective::AllReduce, Algorithm::Ring, 4).write().unwrap();
    assert_eq!(boxes(&ring, &[], "critical"), (28, 7));
    assert_eq!(boxes(&ring, &[1, 2], "fault"), (14, 0));
    let race = ALL_PAIRS.replacen(r#"depid="2" deps="1""#, r#"depid="1" deps="1""#, 1);
    assert_eq!(boxes(&race, &[], "fault"), (72, 2));
    let cycle = ALL_PAIRS.replacen(r#"depid="1" deps="1""#, r#"depid="0" deps="5""#, 1);
    assert_eq!(boxes(&cycle, &[], "fault"), (72, 1));
    let dangling =
        ALL_PAIRS.replacen(r#"depid="1""#, r#"depid="99""#, 1).replacen(r#"send="1""#, r#"send="-9""#, 1);
    assert_eq!(boxes(&dangling, &[], "critical"), (72, 0));
}
