//! A grid as flags give it, and as `run.json` stores it.

use std::collections::BTreeMap;

use collbench_core::collective::size::MAX_RANGE_VALUES;
use collbench_core::{Error, Result};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};
use serde_json::Value;

use super::{Axis, Cell, Flag, Grid, parse};

impl Axis {
    /// The axes that a sweep takes a list for.
    pub fn with_flags() -> impl Iterator<Item = (Self, Flag)> {
        Self::ALL.into_iter().filter_map(|axis| Some((axis, axis.flag()?)))
    }
}

impl Grid {
    /// The grid that an axis's flag gives.
    pub fn of_flag(axis: Axis, list: &str) -> Result<Self> {
        let mut grid = Self::default();
        for item in parse::items(list)? {
            if grid.add_item(axis, item)? > MAX_RANGE_VALUES {
                return Err(Error::Invalid(format!("it has more than {MAX_RANGE_VALUES} values")));
            }
        }
        Ok(grid)
    }

    /// An axis's values, as columns and labels spell them.
    pub fn values(&self, axis: Axis) -> impl Iterator<Item = String> {
        self.cross(axis, Cell::default()).map(move |cell| cell.value(axis))
    }

    /// Gives each empty axis its flag's default, and drops repeated values.
    pub fn fill_defaults(&mut self) {
        let mut defaults = Self::default();
        for (axis, flag) in Axis::with_flags().filter(|&(axis, _)| self.values(axis).next().is_none()) {
            for item in flag.default.split_terminator(',') {
                defaults.add_item(axis, item).expect("a flag takes its own default");
            }
        }
        self.merge(defaults);
    }
}

/// A list for each flag's name. Numbers are numbers, and the other values text.
impl Serialize for Grid {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let stored = |text: String| text.parse::<u64>().map_or_else(|_| text.into(), Value::from);
        let list = |axis| Some(Vec::from_iter(self.values(axis).map(stored))).filter(|it| !it.is_empty());
        serializer.collect_map(Axis::with_flags().map(|(axis, flag)| (flag.name, list(axis))))
    }
}

impl<'de> Deserialize<'de> for Grid {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let (mut lists, mut grid) = (BTreeMap::<String, Value>::deserialize(deserializer)?, Self::default());
        for (axis, flag) in Axis::with_flags() {
            let refuse = |cause: String| de::Error::custom(format!("the plan's `{}`: {cause}", flag.name));
            let list = serde_json::from_value::<Option<Vec<Value>>>(lists.remove(flag.name).into());
            for value in list.map_err(|cause| refuse(cause.to_string()))?.into_iter().flatten() {
                grid.add_spelt(axis, &value.as_str().map_or_else(|| value.to_string(), String::from))
                    .map_err(refuse)?;
            }
        }
        Ok(grid)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_usual_value_is_spelt_as_the_table_has_it() {
        assert_eq!(Cell::default().axes(), Axis::ALL.map(Axis::usual));
    }

    #[test]
    fn the_defaults_are_stored_by_flag_and_read_back() {
        let mut grid = Grid::of_flag(Axis::Channels, "auto, 2..8, 4").unwrap();
        grid.fill_defaults();
        let stored = serde_json::to_value(&grid).unwrap();
        assert_eq!(stored["channels"], serde_json::json!(["auto", 2, 4, 8]));
        assert_eq!(stored["protocols"], serde_json::json!(["ll", "ll128", "simple"]));
        assert!(stored["split"].is_null());
        assert_eq!(serde_json::from_value::<Grid>(stored).unwrap(), grid);
    }
}
