//! Reads a pickle of plain values for serde. It knows no opcode that names or calls anything, so nothing can run.
//!
//! A dump refers to each of its keys and frames thousands of times. Here a reference stays one, and what serde does not
//! ask for is never visited.

use std::cell::Cell;
use std::io;
use std::ops::Range;

use serde::de::value::{Error, MapDeserializer, SeqDeserializer};
use serde::de::{Error as _, IntoDeserializer, Visitor};

/// References let a short file stand for a vast value. Reading stops after this much work for each of its bytes.
const WORK_PER_BYTE: usize = 256;

#[derive(Clone, Copy)]
enum Value<'a> {
    None,
    Bool(bool),
    Int(i64),
    Float(f64),
    Text(&'a str),
    /// An index into `Containers::places`. A tuple is a list too.
    List(usize),
    /// The same, with keys and values in turn.
    Dict(usize),
}

pub struct Pickle<'a> {
    root: Value<'a>,
    containers: Containers<'a>,
    work_left: Cell<usize>,
}

/// A value within a pickle.
#[derive(Clone, Copy)]
pub struct Node<'p, 'a> {
    pickle: &'p Pickle<'a>,
    value: Value<'a>,
}

impl<'a> Pickle<'a> {
    pub fn parse(bytes: &'a [u8]) -> io::Result<Self> {
        let mut machine = Machine { rest: bytes, ..Machine::default() };
        // Most items are references of two bytes.
        machine.containers.items.reserve((bytes.len() / 2).min(1 << 20));
        let root = machine.run()?;
        Ok(Self { root, containers: machine.containers, work_left: Cell::new(bytes.len() * WORK_PER_BYTE) })
    }

    pub fn root(&self) -> Node<'_, 'a> {
        Node { pickle: self, value: self.root }
    }
}

/// The items of all lists and dictionaries in one allocation, since a dump has tens of thousands of small ones.
#[derive(Default)]
struct Containers<'a> {
    items: Vec<Value<'a>>,
    /// Where each one's items are, and where its room ends.
    places: Vec<(Range<usize>, usize)>,
}

impl<'a> Containers<'a> {
    fn get(&self, index: usize) -> &[Value<'a>] {
        &self.items[self.places[index].0.clone()]
    }

    fn extend(&mut self, index: usize, more: &[Value<'a>]) {
        let (place, room_end) = &mut self.places[index];
        if place.end + more.len() > *room_end {
            // It moves to the end, and its room doubles.
            let (start, length) = (self.items.len(), place.len());
            self.items.extend_from_within(place.clone());
            (*place, *room_end) = (start..start + length, start + 2 * length + more.len());
            self.items.resize(*room_end, Value::None);
        }
        self.items[place.end..][..more.len()].copy_from_slice(more);
        place.end += more.len();
    }
}

#[derive(Default)]
struct Machine<'a> {
    rest: &'a [u8],
    stack: Vec<Value<'a>>,
    marks: Vec<usize>,
    memo: Vec<Value<'a>>,
    containers: Containers<'a>,
}

fn malformed() -> io::Error {
    io::Error::other("it is not a valid pickle")
}

impl<'a> Machine<'a> {
    /// The opcodes are those of Python's `pickletools`, for protocols 2 to 5.
    fn run(&mut self) -> io::Result<Value<'a>> {
        loop {
            let [opcode] = self.take()?;
            match opcode {
                b'h' => self.take::<1>().and_then(|[index]| self.recall(index.into()))?,
                b'j' => self.length().and_then(|index| self.recall(index))?,
                b'q' => self.take::<1>().and_then(|[index]| self.remember(index.into()))?,
                b'r' => self.length().and_then(|index| self.remember(index))?,
                0x94 => self.remember(self.memo.len())?,
                b'(' => self.marks.push(self.stack.len()),
                b']' | b')' => self.collect(Value::List, self.stack.len())?,
                b'}' => self.collect(Value::Dict, self.stack.len())?,
                b't' => self.mark().and_then(|from| self.collect(Value::List, from))?,
                0x85..=0x87 => self.collect(Value::List, self.last(usize::from(opcode - 0x84))?)?,
                b'e' | b'u' => self.mark().and_then(|from| self.append(from))?,
                b'a' => self.append(self.last(1)?)?,
                b's' => self.append(self.last(2)?)?,
                // The protocol and the length of a frame.
                0x80 => _ = self.take::<1>()?,
                0x95 => _ = self.take::<8>()?,
                b'.' => return self.stack.pop().ok_or_else(malformed),
                _ => self.scalar(opcode).map(|value| self.stack.push(value))?,
            }
        }
    }

    fn scalar(&mut self, opcode: u8) -> io::Result<Value<'a>> {
        Ok(match opcode {
            b'N' => Value::None,
            0x88 | 0x89 => Value::Bool(opcode == 0x88),
            b'K' => Value::Int(u8::from_le_bytes(self.take()?).into()),
            b'M' => Value::Int(u16::from_le_bytes(self.take()?).into()),
            b'J' => Value::Int(i32::from_le_bytes(self.take()?).into()),
            0x8a => {
                let digits = self.take::<1>().and_then(|[length]| self.slice(length.into()))?;
                let mut extended = [if digits.last().is_some_and(|top| *top >= 0x80) { 0xff } else { 0 }; 8];
                extended.get_mut(..digits.len()).ok_or_else(malformed)?.copy_from_slice(digits);
                Value::Int(i64::from_le_bytes(extended))
            }
            b'G' => Value::Float(f64::from_be_bytes(self.take()?)),
            b'X' => self.length().and_then(|length| self.text(length))?,
            0x8c => self.take::<1>().and_then(|[length]| self.text(length.into()))?,
            _ => {
                let cause = format!("the pickle holds more than plain values (opcode {opcode:#04x})");
                return Err(io::Error::other(cause));
            }
        })
    }

    fn slice(&mut self, length: usize) -> io::Result<&'a [u8]> {
        self.rest.split_off(..length).ok_or_else(|| io::ErrorKind::UnexpectedEof.into())
    }

    fn take<const N: usize>(&mut self) -> io::Result<[u8; N]> {
        Ok(self.slice(N)?.try_into().expect("the slice has N bytes"))
    }

    fn length(&mut self) -> io::Result<usize> {
        Ok(u32::from_le_bytes(self.take()?) as usize)
    }

    fn text(&mut self, length: usize) -> io::Result<Value<'a>> {
        // A path in a frame need not be UTF-8.
        Ok(Value::Text(self.slice(length)?.utf8_chunks().next().map_or("", |chunk| chunk.valid())))
    }

    fn mark(&mut self) -> io::Result<usize> {
        self.marks.pop().ok_or_else(malformed)
    }

    /// Where the last `count` values of the stack begin.
    fn last(&self, count: usize) -> io::Result<usize> {
        self.stack.len().checked_sub(count).ok_or_else(malformed)
    }

    fn remember(&mut self, index: usize) -> io::Result<()> {
        let value = self.stack[self.last(1)?];
        // Writers count up from 0 or 1.
        if (self.memo.len()..=self.memo.len() + 1).contains(&index) {
            self.memo.resize(index + 1, Value::None);
        }
        self.memo.get_mut(index).map(|slot| *slot = value).ok_or_else(malformed)
    }

    fn recall(&mut self, index: usize) -> io::Result<()> {
        self.memo.get(index).map(|value| self.stack.push(*value)).ok_or_else(malformed)
    }

    /// Makes a container of the stack's values from `from` on.
    fn collect(&mut self, container: fn(usize) -> Value<'a>, from: usize) -> io::Result<()> {
        let index = self.containers.places.len();
        self.containers.places.push((0..0, 0));
        self.containers.extend(index, self.stack.get(from..).ok_or_else(malformed)?);
        self.stack.truncate(from);
        self.stack.push(container(index));
        Ok(())
    }

    /// Moves the stack's values from `from` on into the container below them.
    fn append(&mut self, from: usize) -> io::Result<()> {
        let Some(&(Value::List(index) | Value::Dict(index))) = self.stack.get(from.wrapping_sub(1)) else {
            return Err(malformed());
        };
        self.containers.extend(index, &self.stack[from..]);
        self.stack.truncate(from);
        Ok(())
    }
}

impl<'p, 'a> Node<'p, 'a> {
    /// A dictionary's value.
    pub fn get(self, key: &str) -> Option<Self> {
        let Value::Dict(index) = self.value else { return None };
        let mut pairs = self.pickle.containers.get(index).chunks_exact(2);
        let pair = pairs.find(|pair| matches!(pair[0], Value::Text(text) if text == key))?;
        Some(Self { value: pair[1], ..self })
    }

    /// A list's item.
    pub fn at(self, position: usize) -> Option<Self> {
        let Value::List(index) = self.value else { return None };
        Some(Self { value: *self.pickle.containers.get(index).get(position)?, ..self })
    }

    fn spend(self, work: usize) -> Result<(), Error> {
        let left = self.pickle.work_left.get().checked_sub(work);
        left.map(|left| self.pickle.work_left.set(left))
            .ok_or_else(|| Error::custom("it repeats itself too often"))
    }

    fn items(self, index: usize) -> Result<&'p [Value<'a>], Error> {
        // An item costs about as much as this many bytes of text.
        const ITEM_WORK: usize = 16;
        let items = self.pickle.containers.get(index);
        self.spend(items.len() * ITEM_WORK).map(|()| items)
    }
}

impl<'a> serde::Deserializer<'a> for Node<'_, 'a> {
    type Error = Error;

    fn deserialize_any<V: Visitor<'a>>(self, visitor: V) -> Result<V::Value, Error> {
        let node = |value: &Value<'a>| Self { value: *value, ..self };
        match self.value {
            Value::None => visitor.visit_unit(),
            Value::Bool(value) => visitor.visit_bool(value),
            Value::Int(value) => visitor.visit_i64(value),
            Value::Float(value) => visitor.visit_f64(value),
            Value::Text(text) => self.spend(text.len()).and_then(|()| visitor.visit_borrowed_str(text)),
            Value::List(index) => {
                visitor.visit_seq(SeqDeserializer::new(self.items(index)?.iter().map(node)))
            }
            Value::Dict(index) => {
                let pairs = self.items(index)?.chunks_exact(2).map(|pair| (node(&pair[0]), node(&pair[1])));
                visitor.visit_map(MapDeserializer::new(pairs))
            }
        }
    }

    fn deserialize_option<V: Visitor<'a>>(self, visitor: V) -> Result<V::Value, Error> {
        if matches!(self.value, Value::None) { visitor.visit_none() } else { visitor.visit_some(self) }
    }

    fn deserialize_ignored_any<V: Visitor<'a>>(self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_unit()
    }

    serde::forward_to_deserialize_any! {
        <V: Visitor<'a>>
        bool i8 i16 i32 i64 u8 u16 u32 u64 f32 f64 char str string bytes byte_buf unit unit_struct newtype_struct seq
        tuple tuple_struct map struct enum identifier
    }
}

impl<'a> IntoDeserializer<'a> for Node<'_, 'a> {
    type Deserializer = Self;

    fn into_deserializer(self) -> Self {
        self
    }
}
