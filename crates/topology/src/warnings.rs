//! What the user should know about their machine or their files. A message that recurs is given once.

#[derive(Default)]
pub struct Warnings(Vec<Warning>);

struct Warning {
    place: Option<String>,
    message: String,
    repeats: usize,
}

impl Warnings {
    /// Line 0 stands for an element that was detected.
    pub fn at(&mut self, file: &str, line: u32, message: impl Into<String>) {
        let place = if line == 0 { "as detected".into() } else { format!("{file}:{line}") };
        self.push(Some(place), message.into());
    }

    /// A warning from one of `nodes` nodes.
    pub fn on_node(&mut self, node: usize, nodes: usize, message: impl Into<String>) {
        self.push((nodes > 1).then(|| format!("node {node}")), message.into());
    }

    pub fn add(&mut self, message: impl Into<String>) {
        self.push(None, message.into());
    }

    fn push(&mut self, place: Option<String>, message: String) {
        match self.0.iter_mut().find(|known| known.message == message) {
            Some(known) => known.repeats += 1,
            None => self.0.push(Warning { place, message, repeats: 0 }),
        }
    }

    pub fn lines(&self) -> Vec<String> {
        let line = |Warning { place, message, repeats }: &Warning| match (place, repeats) {
            (None, _) => message.clone(),
            (Some(place), 0) => format!("{place}: {message}"),
            (Some(place), _) => format!("{place} and {repeats} more: {message}"),
        };
        self.0.iter().map(line).collect()
    }
}
