//! What a gRPC call's path and headers say: its method and its timeout.

use std::time::Duration;

use super::proto::inference_service_server::SERVICE_NAME;
use super::requests;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Method {
    Generate,
    Constrain,
    Rank,
    Cancel,
    ListRequests,
    GetRequest,
    LoadGrammar,
    ListGrammars,
    RemoveGrammar,
    Health,
}

impl Method {
    /// The method of InferenceService that an HTTP path names.
    pub fn of_path(path: &str) -> Option<Self> {
        Some(match path.strip_prefix('/')?.strip_prefix(SERVICE_NAME)? {
            "/Generate" => Self::Generate,
            "/Constrain" => Self::Constrain,
            "/Rank" => Self::Rank,
            "/Cancel" => Self::Cancel,
            "/ListRequests" => Self::ListRequests,
            "/GetRequest" => Self::GetRequest,
            "/LoadGrammar" => Self::LoadGrammar,
            "/ListGrammars" => Self::ListGrammars,
            "/RemoveGrammar" => Self::RemoveGrammar,
            "/Health" => Self::Health,
            _ => return None,
        })
    }

    /// What this method's message takes when decoded, beyond its size on the wire.
    pub fn list_bytes(self, message: &[u8]) -> u64 {
        match self {
            Self::Generate => requests::generate_list_bytes(message),
            Self::Constrain => requests::constrain_list_bytes(message),
            Self::Rank => requests::rank_list_bytes(message),
            _ => 0,
        }
    }
}

/// A `grpc-timeout` header: up to eight digits and a unit.
pub fn parse_timeout(text: &str) -> Option<Duration> {
    let (digits, unit) = text.split_at_checked(text.len().checked_sub(1)?)?;
    let unit = match unit {
        "H" => Duration::from_secs(3600),
        "M" => Duration::from_secs(60),
        "S" => Duration::from_secs(1),
        "m" => Duration::from_millis(1),
        "u" => Duration::from_micros(1),
        "n" => Duration::from_nanos(1),
        _ => return None,
    };
    unit.checked_mul(digits.parse().ok()?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn timeouts_parse_in_every_unit() {
        let nanoseconds = |text| parse_timeout(text).map(|timeout| timeout.as_nanos());
        let parsed = ["2n", "2u", "2m", "2S", "2M", "99999999H"].map(nanoseconds);
        let second = 1_000_000_000;
        let expected = [2, 2000, 2_000_000, 2 * second, 120 * second, 99_999_999 * 3600 * second];
        assert_eq!(parsed, expected.map(Some));
        assert_eq!(["", "S", "2", "2s", "-2S", "2é"].map(nanoseconds), [None; 6]);
    }

    /// A method that is missing here would skip the limits on messages.
    #[test]
    fn every_method_of_the_service_is_known() {
        let source = include_str!("../../../proto/queuellm/v1/inference.proto");
        let names =
            source.lines().filter_map(|line| line.trim().strip_prefix("rpc ")?.split('(').next());
        let known = |name| Method::of_path(&format!("/{SERVICE_NAME}/{name}"));
        let names: Vec<_> = names.collect();
        assert!(names.contains(&"Generate"));
        for name in names {
            assert_eq!(known(name).map(|method| format!("{method:?}")).as_deref(), Some(name));
        }
    }
}
