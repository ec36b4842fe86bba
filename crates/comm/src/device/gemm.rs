//! A bf16 GEMM on a stream of its own, whose result is known exactly.
//!
//! The inputs repeat two short tables of small integers. So the result has only a few hundred distinct values, and
//! every sum is exact in f32, in whatever order it is taken.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use collbench_core::collective::GemmShape;
use collbench_core::{Error, Result};
use half::bf16;

use super::cuda::CublasHandle;
use super::{Advance, Buffer, Device, Marks, Pattern, Stream};

/// The lengths of the inputs' tables. They are primes, so that rows differ in nearly every shape.
const PERIODS: [usize; 2] = [31, 29];
/// Its square times [`GemmShape::MAX_SIDE`] is below 2²⁴.
const LARGEST_INPUT: i8 = 7;
/// On the host, lanes that share the worker get a turn after about this many multiplications.
const TURN_LENGTH: usize = 4096;
const START: usize = 0;
const END: usize = 1;

/// A GEMM with its own stream and matrices, which can be run and checked any number of times.
pub struct Gemm {
    stream: Stream,
    matrices: Arc<Matrices>,
    expected: Pattern,
    marks: Marks,
    /// The host has none.
    cublas: Option<CublasHandle>,
}

struct Matrices {
    shape: GemmShape,
    a: Buffer,
    b: Buffer,
    c: Buffer,
}

/// A GEMM that has ended.
pub struct GemmOutcome {
    /// By the clock of the device's marks.
    pub span_ns: Range<u64>,
    /// How many elements of the result are wrong.
    pub wrong_elements: u64,
    /// The offset of the first of them in the result, in elements.
    pub first_wrong: Option<u64>,
}

impl Gemm {
    /// It may wait for running kernels, since cuBLAS loads its own here.
    pub fn new(device: &Device, shape: GemmShape) -> Result<Self> {
        if [shape.m, shape.n, shape.k].iter().any(|side| !(1..=GemmShape::MAX_SIDE).contains(side)) {
            return Err(Error::invalid(shape, format!("a side is outside 1 to {}", GemmShape::MAX_SIDE)));
        }
        let mut stream = device.stream()?;
        let [a, b, c] = shape.matrix_bytes().map(|bytes| device.alloc(bytes));
        let matrices = Matrices { shape, a: a?, b: b?, c: c? };
        let (left, right) = (input_table(PERIODS[0]), input_table(PERIODS[1]));
        let inputs =
            [(matrices.a.clone(), pattern(&left, device)?), (matrices.b.clone(), pattern(&right, device)?)];
        // SAFETY: these are separate, whole allocations of the device, which only this stream uses.
        unsafe { Pattern::fill(&mut stream, &inputs)? };
        let mut gemm = Self {
            expected: pattern(&result_table(shape, &left, &right), device)?,
            cublas: stream.cuda().ok().map(CublasHandle::new).transpose()?,
            marks: Marks::new(device, 2)?,
            matrices: Arc::new(matrices),
            stream,
        };
        gemm.queue()?;
        gemm.finish().map(|_| gemm)
    }

    /// Makes every element of the result wrong, so that a GEMM that does not run cannot pass.
    pub fn poison(&mut self) -> Result<()> {
        let poison = [(self.matrices.c.clone(), Pattern { inverted: true, ..self.expected.clone() })];
        // SAFETY: as in `new`.
        unsafe { Pattern::fill(&mut self.stream, &poison)? };
        self.stream.synchronize()
    }

    /// Queues a GEMM that starts with [`Gemm::finish`], so that queueing it costs it no time.
    pub fn queue_alone(&mut self) -> Result<()> {
        self.stream.hold()?;
        self.queue()
    }

    /// Queues a GEMM that starts when another stream passes a mark, which must have been cleared.
    pub fn queue_after(&mut self, marks: &Marks, mark: usize) -> Result<()> {
        marks.queue_wait(mark, &mut self.stream)?;
        self.queue()
    }

    /// Waits for the GEMM, and checks it.
    pub fn finish(&mut self) -> Result<GemmOutcome> {
        let result = [(self.matrices.c.clone(), self.expected.clone(), 0)];
        // SAFETY: as in `new`.
        let (wrong_elements, address) = unsafe {
            match Pattern::compare(&mut self.stream, &result)?[0] {
                0 => (0, None),
                wrong => (wrong, Pattern::first_difference(&mut self.stream, &result)?),
            }
        };
        let first_wrong = address.map(|at| (at - self.matrices.c.address()) / GemmShape::ELEMENT_BYTES);
        let span_ns = self.marks.time_ns(START)..self.marks.time_ns(END);
        Ok(GemmOutcome { span_ns, wrong_elements, first_wrong })
    }

    fn queue(&mut self) -> Result<()> {
        self.marks.queue(START, &mut self.stream)?;
        self.stream.keep(&self.matrices);
        let Matrices { shape, a, b, c } = &*self.matrices;
        match &self.cublas {
            // SAFETY: the multiplier was made for this stream, which now keeps the matrices of this shape.
            Some(cublas) => unsafe {
                cublas.queue(self.stream.cuda()?, *shape, [a, b, c].map(Buffer::address))?
            },
            None => {
                let (matrices, done) = (self.matrices.clone(), AtomicUsize::new(0));
                self.stream.push(Arc::new(move || matrices.multiply_some(&done)))?
            }
        }
        self.marks.queue(END, &mut self.stream)
    }
}

fn input_table(period: usize) -> Vec<f32> {
    let mut random = fastrand::Rng::with_seed(period as u64);
    (0..period).map(|_| random.i8(-LARGEST_INPUT..=LARGEST_INPUT).into()).collect()
}

/// The result's first columns, after which it repeats.
fn result_table(shape: GemmShape, left: &[f32], right: &[f32]) -> Vec<f32> {
    fn line(table: &[f32], start: usize) -> impl Iterator<Item = &f32> {
        table.iter().cycle().skip(start % table.len())
    }
    let (m, k) = (shape.m as usize, shape.k as usize);
    let sum = |row: usize, column: usize| {
        line(left, row * k).zip(line(right, column * k)).take(k).fold(0.0, |sum, (a, b)| sum + a * b)
    };
    let column =
        |column| Vec::from_iter((0..left.len()).map(|row| sum(row, column))).into_iter().cycle().take(m);
    (0..right.len()).flat_map(column).collect()
}

fn pattern(values: &[f32], device: &Device) -> Result<Pattern> {
    let bytes: Vec<u8> = values.iter().flat_map(|&value| bf16::from_f32(value).to_ne_bytes()).collect();
    let table = device.upload(&bytes)?;
    Ok(Pattern { table, element_bytes: GemmShape::ELEMENT_BYTES, phase: 0, inverted: false })
}

impl Matrices {
    /// One turn of the host's compute loop. `done` counts elements of the result.
    fn multiply_some(&self, done: &AtomicUsize) -> Advance {
        let Self { shape, a, b, c } = self;
        let [m, n, k] = [shape.m, shape.n, shape.k].map(|side| side as usize);
        // SAFETY: these are whole host allocations of this shape, and only this stream's one worker is using them.
        let (a, b, c) = unsafe {
            (
                std::slice::from_raw_parts(a.address() as *const bf16, m * k),
                std::slice::from_raw_parts(b.address() as *const bf16, n * k),
                std::slice::from_raw_parts_mut(c.address() as *mut bf16, m * n),
            )
        };
        let count = TURN_LENGTH.div_ceil(k);
        let first = done.fetch_add(count, Ordering::Relaxed);
        for (at, element) in c.iter_mut().enumerate().skip(first).take(count) {
            let (row, column) = (&a[at % m * k..][..k], &b[at / m * k..][..k]);
            let sum = row.iter().zip(column).fold(0.0, |sum, (a, b)| sum + a.to_f32() * b.to_f32());
            *element = bf16::from_f32(sum);
        }
        if first + count < m * n { Advance::Moved } else { Advance::Done }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn results_are_checked(device: &Device, shapes: &[[u32; 3]]) {
        for &[m, n, k] in shapes {
            let mut gemm = Gemm::new(device, GemmShape { m, n, k }).unwrap();
            gemm.poison().unwrap();
            assert_eq!(gemm.finish().unwrap().wrong_elements, u64::from(m * n));
            gemm.queue_alone().unwrap();
            let outcome = gemm.finish().unwrap();
            assert!(outcome.wrong_elements == 0 && !outcome.span_ns.is_empty(), "{m}x{n}x{k}");

            // One input is changed, which spoils a row of the result and nothing else.
            gemm.stream.write(&gemm.matrices.a, &bf16::from_f32(4096.0).to_ne_bytes()).unwrap();
            gemm.queue_alone().unwrap();
            let wrong = gemm.finish().unwrap().wrong_elements;
            assert!((u64::from(n / 2)..=n.into()).contains(&wrong), "{m}x{n}x{k}: {wrong}");
        }
    }

    #[test]
    fn the_host_multiplies_exactly() {
        results_are_checked(&Device::cpu(), &[[64, 64, 64], [33, 70, 5], [1, 40, 5000], [70, 30, 31]]);
    }

    #[test]
    #[ignore = "needs a GPU and cuBLAS"]
    fn a_gpu_multiplies_exactly() {
        let shapes = [[8192, 8192, 8192], [33, 70, 5], [128, 128, GemmShape::MAX_SIDE], [4097, 1000, 777]];
        results_are_checked(&Device::cuda(0).unwrap(), &shapes);
    }

    #[test]
    fn a_side_that_is_empty_or_too_long_is_refused() {
        for [m, n, k] in [[4, 4, 0], [u32::MAX, u32::MAX, 1]] {
            assert!(matches!(Gemm::new(&Device::cpu(), GemmShape { m, n, k }), Err(Error::Invalid(_))));
        }
    }

    #[test]
    fn a_gemm_starts_at_another_streams_mark() {
        let device = Device::cpu();
        let mut gemm = Gemm::new(&device, GemmShape { m: 8, n: 8, k: 8 }).unwrap();
        let marks = Marks::new(&device, 1).unwrap();
        marks.pass(0);
        marks.clear(0);
        gemm.queue_after(&marks, 0).unwrap();
        assert!(!gemm.stream.is_idle(std::time::Duration::from_millis(5)).unwrap());
        marks.pass(0);
        assert!(gemm.finish().unwrap().span_ns.start >= marks.time_ns(0));
    }
}
