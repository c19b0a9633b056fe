//! `queuellm requests`: lists a running server's requests, and fetches or cancels them by id.

use std::process::ExitCode;

use serde_json::{Value, json};

use super::client::proto::generate_response::Event;
use super::client::proto::get_request_response::Part;
use super::client::proto::{self, RequestInfo, RequestState};
use super::client::{Client, ServerArgs, time};
use super::output;
use super::screen::Screen;
use queuellm_base::error::{Error, Result, bad_input, failed};
use queuellm_base::show::one_line;

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    action: Option<Action>,

    #[command(flatten)]
    filter: Filter,

    /// Print one JSON object for each request
    #[arg(long, global = true)]
    json: bool,

    #[command(flatten)]
    server: ServerArgs,
}

#[derive(clap::Subcommand)]
enum Action {
    /// List the requests, which is the default
    List(Filter),
    /// Print a request's output so far, and its state on stderr
    Get(Get),
    /// End requests, durable or not
    Cancel {
        /// Each is a request's id, or its x-request-id
        #[arg(required = true, value_name = "ID")]
        ids: Vec<String>,
        /// Also delete a durable request's prompt and output
        #[arg(long)]
        forget: bool,
    },
}

#[derive(clap::Args)]
struct Filter {
    /// Also list requests that have ended
    #[arg(short, long)]
    all: bool,
    /// List only this caller's requests
    #[arg(long, value_name = "NAME")]
    caller: Option<String>,
    /// Print only the ids
    #[arg(short, long)]
    quiet: bool,
}

#[derive(clap::Args)]
struct Get {
    /// The request's id, or its x-request-id
    id: String,
    /// Go on until a durable request ends
    #[arg(short, long)]
    follow: bool,
    /// Which of the request's choices to print
    #[arg(long, value_name = "N", default_value_t = 0)]
    choice: u32,
}

pub fn run(Args { action, filter, json, server }: Args) -> Result<ExitCode> {
    // `requests --caller NAME cancel ID` would otherwise seem to spare other callers.
    if action.is_some() && (filter.all || filter.quiet || filter.caller.is_some()) {
        return Err(bad_input!(
            "--all, --caller and --quiet are for `requests` alone, or go after `list`"
        ));
    }
    server.with_client(async |client| match action.unwrap_or(Action::List(filter)) {
        Action::List(filter) => list(client, filter, json).await,
        Action::Get(asked) => get(client, asked, json).await,
        Action::Cancel { ids, forget } => cancel(client, ids, forget, json).await,
    })?;
    Ok(ExitCode::SUCCESS)
}

async fn list(client: &Client, Filter { all, caller, quiet }: Filter, json: bool) -> Result<()> {
    let asked =
        proto::ListRequestsRequest { include_ended: all, caller: caller.unwrap_or_default() };
    let explain = |status| client.explain(status);
    let listing = client.service().list_requests(client.request(asked)).await;
    let (mut listing, mut requests) = (listing.map_err(explain)?.into_inner(), Vec::new());
    while let Some(message) = listing.message().await.map_err(explain)? {
        requests.extend(message.request);
    }
    // Those that run, then the queue in its order, then the rest from the latest.
    requests.sort_by_key(|request| match request.state() {
        RequestState::Prefill | RequestState::Decode => (0, 0),
        RequestState::Queued => (1, request.queue_position.into()),
        _ => request.seconds_since_end.map_or((2, 0), |seconds| (3, (1e3 * seconds) as u64)),
    });
    output::write_results(|out| {
        if json {
            return requests.iter().try_for_each(|request| writeln!(out, "{}", as_json(request)));
        }
        if quiet {
            return requests
                .iter()
                .try_for_each(|it| writeln!(out, "{}", output::printable(&it.request_id)));
        }
        let heading =
            ["ID", "STATE", "PROMPT", "OUTPUT", "AGE", "CALLER", "FROM"].map(String::from);
        output::write_table(
            out,
            &Vec::from_iter([heading].into_iter().chain(requests.iter().map(row))),
        )
    })
    .map(drop)
}

fn row(request: &RequestInfo) -> [String; 7] {
    let RequestInfo { route, x_request_id, durable, .. } = request;
    let header = format!("x-request-id {x_request_id}");
    let origin =
        [(!route.is_empty(), &**route), (*durable, "durable"), (!x_request_id.is_empty(), &header)];
    [
        request.request_id.clone(),
        state(request),
        request.prompt_tokens.to_string(),
        format!("{}/{}", request.output_tokens, request.max_tokens),
        time(request.seconds_since_arrival),
        request.caller.clone(),
        Vec::from_iter(origin.into_iter().filter_map(|(is_shown, text)| is_shown.then_some(text)))
            .join(", "),
    ]
}

fn state(request: &RequestInfo) -> String {
    let name = request.state().as_str_name().trim_start_matches("REQUEST_STATE_").to_lowercase();
    match request.state() {
        RequestState::Queued => format!("{name} (place {})", request.queue_position),
        RequestState::Prefill => format!("{name} ({} done)", request.prompt_tokens_done),
        _ if request.detail.is_empty() => name,
        _ => format!("{name} ({})", request.detail),
    }
}

fn as_json(request: &RequestInfo) -> Value {
    let mut object = json!(request);
    object["state"] = request.state().as_str_name().into();
    object
}

async fn get(client: &Client, Get { id, follow, choice }: Get, json: bool) -> Result<()> {
    let asked = proto::GetRequestRequest { request_id: id, follow, choice, resume_from: 0 };
    let explain = |status| client.explain(status);
    let parts = client.service().get_request(client.request(asked)).await;
    let mut parts = parts.map_err(explain)?.into_inner();
    let (mut info, mut whole, mut screen) = (None, proto::Delta::default(), Screen::new());
    let (mut accepted, mut finished) = (None, None);
    while let Some(message) = parts.message().await.map_err(explain)? {
        match message.part {
            Some(Part::Request(request)) => info = Some(request),
            Some(Part::Output(output)) => match output.event {
                Some(Event::Accepted(event)) => accepted = Some(event),
                Some(Event::Delta(delta)) => {
                    if !json {
                        screen.reasoning(&delta.reasoning);
                        if !screen.answer(&delta.text)? {
                            return Ok(());
                        }
                    }
                    append(&mut whole, delta);
                }
                Some(Event::Finished(event)) => finished = Some(event),
                _ => {}
            },
            None => {}
        }
    }
    drop(screen);
    let mut info = info.ok_or_else(|| failed!("the server did not describe the request"))?;
    if let Some(finished) = &finished {
        // It may have ended while it was followed.
        info.set_state(RequestState::Finished);
        info.detail =
            finished.reason().as_str_name().trim_start_matches("FINISH_REASON_").to_lowercase();
        info.output_tokens = finished.output_tokens;
    }
    if json {
        let mut object = as_json(&info);
        (object["accepted"], object["output"]) = (json!(accepted), json!(whole));
        object["finished"] = json!(finished);
        if let Some(finished) = &finished {
            object["finished"]["reason"] = finished.reason().as_str_name().into();
        }
        return output::print_line(object);
    }
    let [id, state, prompt, tokens, ..] = row(&info);
    let is_lost = !info.durable && info.output_tokens > 0 && whole.token_ids.is_empty();
    let lost = if is_lost && info.choices == 1 { "; its output is not kept" } else { "" };
    output::note(format_args!(
        "{id}: {state}, {prompt} prompt tokens, {tokens} output tokens{lost}"
    ));
    Ok(())
}

/// Protobuf's own merge joins every list, whatever a delta may come to hold. It would replace texts.
fn append(whole: &mut proto::Delta, mut next: proto::Delta) {
    use prost::Message;
    whole.text += &std::mem::take(&mut next.text);
    whole.reasoning += &std::mem::take(&mut next.reasoning);
    (next.offset, next.prompt_offset) = (0, 0);
    whole.merge(&next.encode_to_vec()[..]).expect("it was just encoded");
}

/// Tries every id, and then fails as the last one that failed did.
async fn cancel(client: &Client, ids: Vec<String>, forget: bool, json: bool) -> Result<()> {
    let mut failure: Option<Error> = None;
    for id in ids {
        let asked = proto::CancelRequest { request_id: id.clone(), forget };
        let reply = match client.service().cancel(client.request(asked)).await {
            Ok(reply) => reply.into_inner(),
            Err(status) => {
                if let Some(earlier) = failure.replace(client.explain(status)) {
                    output::note(format_args!("error: {earlier}"));
                }
                continue;
            }
        };
        let (shown, tokens) = (one_line(&id, usize::MAX), reply.output_tokens);
        output::print_line(match reply.cancelled_requests {
            _ if json => {
                let mut object = json!(reply);
                object["request_id"] = id.into();
                object.to_string()
            }
            0 => format!("{shown}: had already ended, with {tokens} tokens"),
            1 => format!("{shown}: cancelled after {tokens} tokens"),
            count => format!("{shown}: cancelled {count} requests, after {tokens} tokens"),
        })?;
    }
    failure.map_or(Ok(()), Err)
}
