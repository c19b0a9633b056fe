//! `queuellm status`: a running server's queue, speed and memory, and what limits it.

use std::io::{self, Write};
use std::process::ExitCode;

use serde_json::json;

use super::client::proto::{
    Activity, HealthRequest, HealthResponse, QueueLimit, SpeedLimit, State,
};
use super::client::{ServerArgs, time};
use super::output::{self, figure, printable};
use queuellm_base::error::Result;
use queuellm_base::memory::Bytes;

#[derive(clap::Args)]
pub struct Args {
    /// Print one JSON object: the reply of the Health RPC
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    server: ServerArgs,
}

/// The status is 0 only if the server is ready.
pub fn run(args: &Args) -> Result<ExitCode> {
    let (health, address) = args.server.with_client(async |client| {
        let reply = client.service().health(client.request(HealthRequest {})).await;
        Ok((
            reply.map_err(|status| client.explain(status))?.into_inner(),
            client.address.to_string(),
        ))
    })?;
    output::write_results(|out| match args.json {
        true => writeln!(out, "{}", as_json(&health)),
        false => write(&health, &address, out),
    })?;
    Ok(ExitCode::from(u8::from(health.state() != State::Ready)))
}

fn as_json(health: &HealthResponse) -> serde_json::Value {
    let mut object = json!(health);
    object["state"] = health.state().as_str_name().into();
    if let Some(activity) = &health.activity {
        object["activity"]["speed_limit"] = activity.speed_limit().as_str_name().into();
        object["activity"]["queue_limit"] = activity.queue_limit().as_str_name().into();
    }
    object
}

fn write(health: &HealthResponse, address: &str, out: &mut dyn Write) -> io::Result<()> {
    let mut line = |label: &str, text: String| writeln!(out, "{label:<10}{}", printable(&text));
    let state = health.state().as_str_name().trim_start_matches("STATE_").to_lowercase();
    let HealthResponse { version, fault, model, numerics_id, io_mode, .. } = health;
    let Some(activity) = &health.activity else {
        return line("server", format!("{address} is {state}; version {version}"));
    };
    let uptime = time(health.uptime_seconds);
    line("server", format!("{address} is {state}; version {version}, up for {uptime}"))?;
    if !fault.is_empty() {
        line("fault", fault.clone())?;
    }
    line("model", format!("{model}; {numerics_id}"))?;
    line("requests", requests(health, activity))?;
    if health.running_requests > 0 {
        line("pass", format!("layer {} of {}", activity.layer, activity.layers))?;
    }
    if health.passes > 0 {
        let [output, prompt, pass] = [
            activity.output_tokens_per_second,
            activity.prompt_tokens_per_second,
            activity.seconds_per_pass,
        ]
        .map(figure);
        let when = if health.running_requests > 0 { "" } else { ", when it last ran" };
        line(
            "speed",
            format!("{output} output and {prompt} prompt tokens a second, {pass} s a pass{when}"),
        )?;
    }
    let rate = figure(health.read_bytes_per_second / 1e9);
    let read = Bytes(health.bytes_read);
    line(
        "disk",
        format!("{io_mode} reads at {rate} GB/s; {read} read in {} passes", health.passes),
    )?;
    let [resident, budget, reserved] =
        [health.memory_resident_bytes, health.memory_budget_bytes, health.memory_reserved_bytes]
            .map(Bytes);
    line(
        "memory",
        format!(
            "{resident} in use of {budget}; {reserved} reserved, and weights may borrow the rest"
        ),
    )?;
    let [pinned, weights, kv, spilled] = [
        // Buffers are whole pages, so they can exceed what they hold.
        health.pinned_bytes.min(health.weight_bytes),
        health.weight_bytes,
        health.kv_resident_bytes,
        health.kv_spilled_bytes,
    ]
    .map(Bytes);
    line("weights", format!("{pinned} of {weights} in memory"))?;
    line("KV", format!("{kv} in memory, {spilled} spilled"))?;
    if health.refused_calls > 0 {
        line(
            "refused",
            format!("{} calls; the server's log has the reasons", health.refused_calls),
        )?;
    }
    speed_limit(health, activity).into_iter().try_for_each(|limit| line("limit", limit))?;
    queue_limit(activity).into_iter().try_for_each(|limit| line("queue", limit.into()))
}

fn requests(health: &HealthResponse, activity: &Activity) -> String {
    let HealthResponse { running_requests, queue_depth, durable_requests, .. } = health;
    let wait = match queue_depth {
        0 => String::new(),
        _ => format!(" (the next has waited {})", time(activity.queue_wait_seconds)),
    };
    format!("{running_requests} running, {queue_depth} queued{wait}; {durable_requests} durable")
}

fn speed_limit(health: &HealthResponse, activity: &Activity) -> Option<String> {
    let busy = format!("compute is busy {:.0}% of the time", 100.0 * activity.compute_share?);
    Some(match activity.speed_limit() {
        SpeedLimit::Unspecified => return None,
        SpeedLimit::Compute => format!("compute: {busy}"),
        SpeedLimit::Disk if health.kv_spilled_bytes > 0 => {
            format!("the disk: {busy}. More --memory would spill less KV")
        }
        SpeedLimit::Disk if health.queue_depth > 0 => {
            format!("the disk: {busy}. More --memory would hold more weights")
        }
        SpeedLimit::Disk => format!(
            "the disk: {busy}. More --memory would hold more weights, and more requests would share the reads"
        ),
    })
}

fn queue_limit(activity: &Activity) -> Option<&'static str> {
    Some(match activity.queue_limit() {
        QueueLimit::Unspecified => return None,
        QueueLimit::Pass => "waits for this pass to end",
        QueueLimit::MaxBatch => {
            "waits for a request to end, since --max-batch allows no more at once"
        }
        QueueLimit::Width => "waits for a request to end, since a wider pass would be no faster",
        QueueLimit::Prompts => "waits for the running prompts, which fill each pass",
        QueueLimit::Memory => "waits for memory; more --memory would run more requests at once",
    })
}
