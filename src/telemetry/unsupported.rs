//! Warnings for the `OTEL_*` values that are not followed. The specification has them ignored, since
//! one environment often serves many programs.

use hyper::header::HeaderName;

use super::destination::is_otlp;
use queuellm_base::show::quoted;

/// A variable, whether a value of it is followed, and what is done if not. `*` stands for
/// `OTEL_EXPORTER_OTLP_`, with or without a signal.
type Rule = (&'static str, fn(&str) -> bool, &'static str);

const DEFAULT: &str = "the default is used";
const RULES: &[Rule] = &[
    ("*PROTOCOL", |it| is_any(it, &["grpc", "http/protobuf"]), "grpc or http/protobuf is used"),
    ("*INSECURE", is_boolean, "it counts as false"),
    ("*TIMEOUT", is_number, DEFAULT),
    ("*COMPRESSION", |it| is_any(it, &["none"]), "exports are not compressed"),
    ("*HEADERS", are_headers, "only its name=value pairs are sent"),
    ("*TEMPORALITY_PREFERENCE", |it| is_any(it, &["cumulative", "delta", "lowmemory"]), DEFAULT),
    ("*DEFAULT_HISTOGRAM_AGGREGATION", |it| is_any(it, &["explicit_bucket_histogram"]), DEFAULT),
    ("OTEL_SDK_DISABLED", is_boolean, "it counts as false"),
    ("OTEL_TRACES_EXPORTER", are_exporters, "only otlp is exported"),
    ("OTEL_METRICS_EXPORTER", are_exporters, "only otlp is exported"),
    ("OTEL_LOGS_EXPORTER", |it| is_any(it, &["none"]), "logs go to stderr"),
    ("OTEL_TRACES_SAMPLER", is_sampler, DEFAULT),
    ("OTEL_TRACES_SAMPLER_ARG", |it| it.parse::<f64>().is_ok(), DEFAULT),
    ("OTEL_PROPAGATORS", are_propagators, "only tracecontext is read"),
    ("OTEL_BSP_SCHEDULE_DELAY", is_number, DEFAULT),
    ("OTEL_METRIC_EXPORT_INTERVAL", is_number, DEFAULT),
    ("OTEL_CONFIG_FILE", |_| false, "only variables are read"),
    ("OTEL_EXPERIMENTAL_CONFIG_FILE", |_| false, "only variables are read"),
];

pub fn warnings(variable: impl Fn(&str) -> Option<String>) -> Vec<String> {
    let mut warnings = Vec::new();
    for &(pattern, is_followed, instead) in RULES {
        let names = match pattern.strip_prefix('*') {
            Some(option) => ["", "TRACES_", "METRICS_"]
                .map(|signal| format!("OTEL_EXPORTER_OTLP_{signal}{option}"))
                .to_vec(),
            None => vec![pattern.to_owned()],
        };
        for name in names {
            let Some(value) = variable(&name).filter(|value| !is_followed(value)) else { continue };
            // Headers hold keys.
            let value = if pattern == "*HEADERS" { "its value".into() } else { quoted(&value) };
            warnings.push(format!("{name}: {value} is not supported, so {instead}"));
        }
    }
    warnings
}

fn is_any(value: &str, known: &[&str]) -> bool {
    known.iter().any(|word| word.eq_ignore_ascii_case(value.trim()))
}

fn is_boolean(value: &str) -> bool {
    is_any(value, &["true", "false"])
}

fn is_number(value: &str) -> bool {
    value.parse::<u32>().is_ok()
}

fn are_headers(list: &str) -> bool {
    let is_name = |name: &str| name.trim().parse::<HeaderName>().is_ok();
    list.split_terminator(',')
        .all(|pair| pair.split_once('=').is_some_and(|(name, _)| is_name(name)))
}

fn are_exporters(list: &str) -> bool {
    list.split(',').all(|name| is_otlp(name) || is_any(name, &["none"]))
}

/// Baggage would matter only to a program that called others.
fn are_propagators(list: &str) -> bool {
    list.split(',').all(|name| is_any(name, &["tracecontext", "baggage"]))
}

/// The SDK reads these in lower case only.
fn is_sampler(name: &str) -> bool {
    let root = name.strip_prefix("parentbased_").unwrap_or(name);
    matches!(root, "always_on" | "always_off" | "traceidratio")
}
