//! How far a running task says that it has come.

use serde::{Deserialize, Serialize};

/// The bytes kept of a message.
const MAX_MESSAGE: usize = 256;

/// What a running task's worker last reported. It is kept in memory, and only for that attempt.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, utoipa::ToSchema)]
pub struct Progress {
    /// From 0 to 1.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub fraction: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub message: Option<String>,
}

impl Progress {
    /// Brings both within their bounds. `None` if there is neither.
    pub fn new(fraction: Option<f64>, message: Option<&str>) -> Option<Self> {
        let fraction = fraction.map(|fraction| fraction.clamp(0.0, 1.0));
        let message = message.map(|text| text[..text.floor_char_boundary(MAX_MESSAGE)].to_owned());
        (fraction.is_some() || message.is_some()).then_some(Self { fraction, message })
    }
}

impl std::fmt::Display for Progress {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let percent = self.fraction.map(|fraction| format!("{:.0}%", 100.0 * fraction));
        f.write_str(&Vec::from_iter(percent.into_iter().chain(self.message.clone())).join(" "))
    }
}
