//! Times `collbench msccl check` on large generated files, and measures its peak memory.
//!
//! Run with `cargo bench --bench msccl_check`. Each case is followed by one with about ten times the steps.

use std::fs::File;
use std::io::{BufWriter, Result, Write};
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Instant;

/// A (buffer letter, first chunk).
type Operand = (char, i64);
type Generator = fn(&mut Writer) -> Result<()>;

const UNUSED: Operand = ('i', -1);

fn main() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("generated.xml");
    println!("{:<52}{:>10}{:>9}{:>9}{:>9}{:>10}", "file", "steps", "MiB", "wall s", "CPU s", "peak MiB");
    let cases: [(&str, Generator); 6] = [
        ("all-to-all, 256 ranks", |out| all_to_all(out, 256, 1)),
        ("all-to-all, 256 ranks, 10 copies", |out| all_to_all(out, 256, 10)),
        ("all-pairs all-reduce, 64 ranks, 25 copies", |out| all_pairs(out, 64, 25)),
        ("all-pairs all-reduce, 64 ranks, 250 copies", |out| all_pairs(out, 64, 250)),
        ("the same, ordered by messages alone, 25 copies", |out| all_pairs_without_waits(out, 64, 25)),
        ("the same, ordered by messages alone, 250 copies", |out| all_pairs_without_waits(out, 64, 250)),
    ];
    for (name, generate) in cases {
        let mut writer = Writer { out: BufWriter::new(File::create(&path)?), position: 0, steps: 0 };
        generate(&mut writer)?;
        writer.out.flush()?;
        let file_mib = path.metadata()?.len() >> 20;
        let (wall_seconds, cpu_seconds, peak_mib) = check(&path)?;
        println!(
            "{name:<52}{:>10}{file_mib:>9}{wall_seconds:>9.2}{cpu_seconds:>9.2}{peak_mib:>10}",
            writer.steps
        );
    }
    Ok(())
}

/// The (wall seconds, CPU seconds, peak MiB) of one check, which must find the file valid.
fn check(path: &Path) -> Result<(f64, f64, i64)> {
    let start = Instant::now();
    let mut command = Command::new(env!("CARGO_BIN_EXE_collbench"));
    let id = command.args(["msccl", "check"]).arg(path).stdout(Stdio::null()).spawn()?.id() as libc::pid_t;
    let mut status = 0;
    // SAFETY: zeroes are a valid `rusage`, both pointers outlive the call, and the child is ours to reap.
    let (reaped, usage) = unsafe {
        let mut usage: libc::rusage = std::mem::zeroed();
        (libc::wait4(id, &mut status, 0, &mut usage), usage)
    };
    assert_eq!((reaped, status), (id, 0), "the check did not pass");
    let seconds = |time: libc::timeval| time.tv_sec as f64 + time.tv_usec as f64 / 1e6;
    Ok((
        start.elapsed().as_secs_f64(),
        seconds(usage.ru_utime) + seconds(usage.ru_stime),
        usage.ru_maxrss >> 10,
    ))
}

/// In place, with a block for each peer.
fn all_to_all(out: &mut Writer, ranks: i64, copies: i64) -> Result<()> {
    out.algo("alltoall", ranks, copies, |out, rank, copy| {
        for (peer, block) in peers(rank, ranks).zip(copy * (ranks - 1)..) {
            out.block(block, peer, peer, copy, |out| {
                out.step("s", ('i', peer * copies + copy), UNUSED, None)?;
                out.step("r", UNUSED, ('o', peer * copies + copy), None)
            })?;
        }
        Ok(())
    })
}

/// A block for each peer swaps chunks and later sums, and one more block adds up.
fn all_pairs(out: &mut Writer, ranks: i64, copies: i64) -> Result<()> {
    out.algo("allreduce", ranks, copies, |out, rank, copy| {
        let first = copy * ranks;
        for peer in peers(rank, ranks) {
            out.block(first + peer, peer, peer, copy, |out| {
                out.step("s", ('i', first + peer), UNUSED, None)?;
                out.step("r", UNUSED, ('s', first + peer), None)?;
                out.step("s", ('i', first + rank), UNUSED, Some((first + rank, ranks - 2)))?;
                out.step("r", UNUSED, ('i', first + peer), None)
            })?;
        }
        out.block(first + rank, -1, -1, copy, |out| {
            let add =
                |peer| out.step("re", ('s', first + peer), ('i', first + rank), Some((first + peer, 1)));
            peers(rank, ranks).try_for_each(add)
        })
    })
}

/// The hard case for finding races: a chunk is sent by one block and overwritten by another, and only the
/// way of the data through the peer puts the two in order.
fn all_pairs_without_waits(out: &mut Writer, ranks: i64, copies: i64) -> Result<()> {
    out.algo("allreduce", ranks, copies, |out, rank, copy| {
        let (first, first_block) = (copy * ranks, copy * (2 * ranks - 1));
        let adder = first_block + 2 * ranks - 2;
        for (peer, block) in peers(rank, ranks).zip((first_block..).step_by(2)) {
            out.block(block, peer, -1, copy, |out| {
                out.step("s", ('i', first + peer), UNUSED, None)?;
                out.step("s", ('i', first + rank), UNUSED, Some((adder, ranks - 2)))
            })?;
            out.block(block + 1, -1, peer, copy, |out| {
                out.step("r", UNUSED, ('s', first + peer), None)?;
                out.step("r", UNUSED, ('i', first + peer), None)
            })?;
        }
        out.block(adder, -1, -1, copy, |out| {
            let add =
                |(peer, block)| out.step("re", ('s', first + peer), ('i', first + rank), Some((block, 0)));
            peers(rank, ranks).zip((first_block + 1..).step_by(2)).try_for_each(add)
        })
    })
}

fn peers(rank: i64, ranks: i64) -> impl Iterator<Item = i64> {
    (0..ranks).filter(move |&peer| peer != rank)
}

struct Writer {
    out: BufWriter<File>,
    /// The steps of the open block so far, and of the file.
    position: u32,
    steps: u64,
}

impl Writer {
    /// Calls `blocks` for each rank and copy. Each copy has a channel, and a chunk for each rank.
    fn algo(
        &mut self,
        collective: &str,
        ranks: i64,
        copies: i64,
        blocks: impl Fn(&mut Self, i64, i64) -> Result<()>,
    ) -> Result<()> {
        let chunks = ranks * copies;
        write!(self.out, r#"<algo name="generated" proto="LL" nchannels="{copies}" ngpus="{ranks}" "#)?;
        writeln!(self.out, r#"nchunksperloop="{chunks}" coll="{collective}" inplace="1">"#)?;
        for rank in 0..ranks {
            writeln!(
                self.out,
                r#"  <gpu id="{rank}" i_chunks="{chunks}" o_chunks="{chunks}" s_chunks="{chunks}">"#
            )?;
            (0..copies).try_for_each(|copy| blocks(self, rank, copy))?;
            writeln!(self.out, "  </gpu>")?;
        }
        writeln!(self.out, "</algo>")
    }

    fn block(
        &mut self,
        id: i64,
        send: i64,
        receive: i64,
        channel: i64,
        steps: impl FnOnce(&mut Self) -> Result<()>,
    ) -> Result<()> {
        writeln!(self.out, r#"    <tb id="{id}" send="{send}" recv="{receive}" chan="{channel}">"#)?;
        self.position = 0;
        steps(self)?;
        writeln!(self.out, "    </tb>")
    }

    fn step(
        &mut self,
        kind: &str,
        source: Operand,
        destination: Operand,
        dependency: Option<(i64, i64)>,
    ) -> Result<()> {
        write!(self.out, r#"      <step s="{}" type="{kind}" "#, self.position)?;
        write!(self.out, r#"srcbuf="{}" srcoff="{}" "#, source.0, source.1)?;
        write!(self.out, r#"dstbuf="{}" dstoff="{}" "#, destination.0, destination.1)?;
        let (block, step) = dependency.unwrap_or((-1, -1));
        self.position += 1;
        self.steps += 1;
        writeln!(self.out, r#"cnt="1" depid="{block}" deps="{step}" hasdep="1"/>"#)
    }
}
