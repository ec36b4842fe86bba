//! What a row of the table of axes says, and the types that are made from the rows.

use std::fmt::Display;
use std::str::FromStr;
use std::sync::LazyLock;

use collbench_core::Result;
use collbench_core::collective::{AlgorithmId, Backend, Collective, DataType, Placement};
use collbench_core::table::Record;

use super::{Axis, Cell};
use crate::{Buffers, Engine, Launch, Split};

/// A row of the table, without its type and its flag.
pub struct Properties {
    pub role: Role,
    /// The value of a cell that says nothing else. For an `Option`, this is how `None` is spelt.
    pub usual: &'static str,
    pub if_missing: IfMissing,
    /// A value as part of a sentence. It is empty if there is nothing to say.
    pub words: fn(&str) -> String,
    pub crossing: Crossing,
}

/// What an axis describes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// The work that is done. Only cells with the same work compete.
    Workload,
    /// What runs it. Each source has its own best setting.
    Source,
    /// A way to do the work, among which the best is chosen.
    Setting,
    /// The ranks that do it.
    Communicator,
    /// The horizontal axis of every chart.
    Size,
}

/// What reading a table does if it lacks the axis's column.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum IfMissing {
    /// It takes the usual value, as it must for an axis that older runs lack.
    Assume,
    /// It takes the usual value, and says so. A column that is there must be filled.
    Warn,
    Refuse,
}

/// Where the plan loops over an axis. A higher number is an inner loop. Resuming relies on the cells' numbers, so the
/// order of existing axes never changes.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Crossing {
    /// The values are measured one after another.
    Turns(u8),
    /// The values are sampled alternately within a turn.
    Candidates(u8),
    /// The machine or the split gives the value.
    None,
}

/// The flag of `sweep` that lists an axis's values. Its name is also the key in configuration files and `run.json`.
#[derive(Clone, Copy)]
pub struct Flag {
    pub name: &'static str,
    pub help: &'static str,
    /// As the flag would give it. The plan may choose otherwise, and must if this is empty.
    pub default: &'static str,
}

impl Properties {
    /// What a row need not say.
    pub const UNSAID: Self = Self {
        role: Role::Workload,
        usual: "",
        if_missing: IfMissing::Assume,
        words: str::to_owned,
        crossing: Crossing::None,
    };
}

macro_rules! axes {
    ($(
        $(#[$doc:meta])*
        $axis:ident => $field:ident: $type:ty { $($property:ident: $value:expr),+ $(,)? }
        $(+ flag $flag:literal { help: $help:literal, default: $default:literal, parse: $parse:expr, })?
    )+) => {
        /// One of the things that a cell asks for.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub enum Axis {
            $($(#[$doc])* $axis,)+
        }

        /// One combination of the axes.
        #[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, serde::Serialize, serde::Deserialize)]
        pub struct Cell {
            /// Its position in the plan.
            pub number: u32,
            $($(#[$doc])* pub $field: $type,)+
            /// The API's element count.
            pub count: u64,
        }

        /// The values to sweep on each axis. An empty list is one that was not given.
        #[derive(Clone, Debug, Default, PartialEq)]
        pub struct Grid {
            $($(#[$doc])* pub $field: Vec<$type>,)+
        }

        impl Axis {
            pub const ALL: [Self; Cell::AXES.len()] = [$(Self::$axis),+];

            fn properties(self) -> &'static declare::Properties {
                #[allow(clippy::needless_update, reason = "some rows give every property")]
                const TABLE: &[declare::Properties] =
                    &[$(declare::Properties { $($property: $value,)+ ..declare::Properties::UNSAID }),+];
                &TABLE[self as usize]
            }

            pub fn flag(self) -> Option<Flag> {
                match self {
                    $($(Self::$axis => Some(Flag { name: $flag, help: $help, default: $default }),)?)+
                    _ => None,
                }
            }
        }

        impl Cell {
            /// The names of the axes' columns, metric labels and span attributes.
            pub const AXES: [&str; [$(Axis::$axis),+].len()] = [$(stringify!($field)),+];

            /// Its value of an axis, as columns and labels spell it.
            pub fn value(&self, axis: Axis) -> String {
                match axis {
                    $(Axis::$axis => declare::Value::spell(&self.$field, axis),)+
                }
            }

            /// The cell with only the axes to `keep`, and usual values elsewhere. It is a key for the cells that agree on those.
            pub fn only(&self, keep: impl Fn(Axis) -> bool) -> Self {
                let usual = Self::usual();
                Self { number: 0, $($field: if keep(Axis::$axis) { self } else { usual }.$field.clone(),)+ count: 0 }
            }

            /// Orders cells by their axes alone.
            pub fn cmp_axes(&self, other: &Self) -> std::cmp::Ordering {
                std::cmp::Ordering::Equal$(.then_with(|| self.$field.cmp(&other.$field)))+
            }

            /// The axes in a line of a table. The number and the count are 0.
            pub(crate) fn read_axes(record: &collbench_core::table::Record) -> collbench_core::Result<Self> {
                Ok(Self { number: 0, $($field: declare::Value::read(record, Axis::$axis)?,)+ count: 0 })
            }

            fn of_usual_values() -> std::result::Result<Self, String> {
                Ok(Self { number: 0, $($field: declare::Value::parse(Axis::$axis.usual(), Axis::$axis)?,)+ count: 0 })
            }
        }

        impl Grid {
            /// Adds the values that an item of the flag's list stands for, and gives the axis's new length.
            fn add_item(&mut self, axis: Axis, item: &str) -> collbench_core::Result<usize> {
                match axis {
                    $($(Axis::$axis => {
                        let parse: fn(&str) -> collbench_core::Result<Vec<$type>> = $parse;
                        self.$field.extend(parse(item)?);
                        Ok(self.$field.len())
                    })?)+
                    _ => Err(collbench_core::Error::invalid(axis, "no flag lists its values")),
                }
            }

            /// Adds a value as [`Grid::values`] spells it.
            fn add_spelt(&mut self, axis: Axis, text: &str) -> std::result::Result<(), String> {
                match axis {
                    $(Axis::$axis => self.$field.push(declare::Value::parse(text, axis)?),)+
                }
                Ok(())
            }

            /// Copies of `cell`, one with each of an axis's values.
            pub fn cross(&self, axis: Axis, cell: Cell) -> Box<dyn Iterator<Item = Cell> + '_> {
                match axis {
                    $(Axis::$axis => {
                        Box::new(self.$field.iter().cloned().map(move |$field| Cell { $field, ..cell.clone() }))
                    })+
                }
            }

            /// Adds the values of another grid. Each value stays only where it first came.
            pub fn merge(&mut self, other: Self) {
                $(self.$field = collbench_core::collective::distinct(self.$field.drain(..).chain(other.$field));)+
            }
        }
    };
}
pub(super) use axes;

impl Axis {
    /// The name of its column, metric label and span attribute.
    pub fn name(self) -> &'static str {
        Cell::AXES[self as usize]
    }

    pub fn role(self) -> Role {
        self.properties().role
    }

    /// Its value in a cell that says nothing else.
    pub fn usual(self) -> &'static str {
        self.properties().usual
    }

    pub fn if_missing(self) -> IfMissing {
        self.properties().if_missing
    }

    pub fn crossing(self) -> Crossing {
        self.properties().crossing
    }

    /// A value as part of a sentence, such as `4 channels`. `None` if it says only that the axis does not apply.
    pub fn words(self, value: &str) -> Option<String> {
        (!value.is_empty()).then(|| (self.properties().words)(value)).filter(|words| !words.is_empty())
    }

    /// All axes, from the plan's outermost loop inwards.
    pub fn by_crossing() -> impl Iterator<Item = Self> + Clone {
        let mut axes = Self::ALL;
        axes.sort_by_key(|axis| axis.crossing());
        axes.into_iter()
    }
}

impl Display for Axis {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.pad(self.name())
    }
}

impl Cell {
    /// Its value of each of [`Axis::ALL`].
    pub fn axes(&self) -> [String; Self::AXES.len()] {
        Axis::ALL.map(|axis| self.value(axis))
    }

    pub(super) fn usual() -> &'static Self {
        static USUAL: LazyLock<Cell> =
            LazyLock::new(|| Cell::of_usual_values().expect("each usual value is one of its axis's type"));
        &USUAL
    }

    /// Whether a title may leave an axis out, since runs seldom vary it and this cell does not.
    pub fn goes_without_saying(&self, axis: Axis) -> bool {
        axis.if_missing() == IfMissing::Assume && self.value(axis) == axis.usual()
    }
}

impl Default for Cell {
    /// The usual value of every axis.
    fn default() -> Self {
        Self::usual().clone()
    }
}

/// The type of an axis.
pub trait Value: Sized {
    fn spell(&self, axis: Axis) -> String;
    fn parse(text: &str, axis: Axis) -> Result<Self, String>;
    fn read(record: &Record, axis: Axis) -> Result<Self>;
}

/// The types of the axes that always have a value.
pub trait Plain: Display + FromStr<Err: Display> {}

impl Plain for AlgorithmId {}
impl Plain for Backend {}
impl Plain for Buffers {}
impl Plain for Collective {}
impl Plain for DataType {}
impl Plain for Engine {}
impl Plain for super::Env {}
impl Plain for Launch {}
impl Plain for Placement {}
impl Plain for Split {}
impl Plain for u32 {}
impl Plain for u64 {}

impl<T: Plain> Value for T {
    fn spell(&self, _: Axis) -> String {
        self.to_string()
    }

    fn parse(text: &str, _: Axis) -> Result<Self, String> {
        text.parse().map_err(|cause: T::Err| cause.to_string())
    }

    fn read(record: &Record, axis: Axis) -> Result<Self> {
        let usual = || Self::parse(axis.usual(), axis).map_err(|cause| record.fault(axis.name(), cause));
        match axis.if_missing() {
            IfMissing::Assume => record.optional(axis.name())?.map_or_else(usual, Ok),
            IfMissing::Warn if !record.has_column(axis.name()) => usual(),
            IfMissing::Warn | IfMissing::Refuse => record.required(axis.name()),
        }
    }
}

impl<T: Display + FromStr<Err: Display>> Value for Option<T> {
    fn spell(&self, axis: Axis) -> String {
        self.as_ref().map_or_else(|| axis.usual().into(), T::to_string)
    }

    fn parse(text: &str, axis: Axis) -> Result<Self, String> {
        (text != axis.usual()).then(|| text.parse().map_err(|cause: T::Err| cause.to_string())).transpose()
    }

    fn read(record: &Record, axis: Axis) -> Result<Self> {
        record.unless(axis.name(), axis.usual())
    }
}
