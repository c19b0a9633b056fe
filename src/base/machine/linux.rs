//! Linux, where whether a machine sleeps is left to whoever runs it.

pub struct Awake;

impl Awake {
    pub fn keep(_reason: &str) -> Self {
        Self
    }
}

/// Arm's Linux gives no name.
pub fn processor() -> Option<String> {
    let facts = std::fs::read_to_string("/proc/cpuinfo").ok()?;
    let line = facts.lines().find(|line| line.starts_with("model name"))?;
    Some(line.split_once(':')?.1.trim().to_owned())
}

/// None are told apart.
pub fn efficiency_cores() -> usize {
    0
}
