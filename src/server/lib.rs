//! The server's two front ends to the engine: gRPC, and OpenAI's API over HTTP.
//!
//! A call goes from `connections` to `grpc` or `http`. What those share is in `state`. This file has the
//! server's lifecycle: listen, start the engine, serve, drain. Its settings are in `queuellm_config`.

mod access;
mod admission;
mod call;
mod capacity;
mod connections;
mod grpc;
mod http;
mod listener;
mod memory;
mod names;
mod policy;
mod refusals;
mod registry;
mod signals;
mod socket;
mod state;
mod upload;

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::oneshot;
use tokio::time::timeout;

use self::access::Access;
use self::capacity::Capacity;
use self::connections::FrontEnd;
use self::grpc::Middleware;
use self::listener::Listener;
use self::registry::Registry;
use self::state::{Lifecycle, Loaded, State};
use queuellm_base::error::{Result, bad_input, failed};
use queuellm_base::memory::MIB;
use queuellm_config::{Address, Settings};
use queuellm_engine::{Engine, Limits};
use queuellm_jobs::durable::DurableRequests;
use queuellm_jobs::hosted::{Hosted, HostedSettings};
use queuellm_telemetry::metrics::{self, EngineReading};

/// They only move bytes. Tokenizing, compiling and the model have other threads.
const ASYNC_THREADS: usize = 2;
/// Blocking jobs go to the idle threads in turn, so with a long life a trickle of jobs would keep
/// every thread that a burst ever started.
const SPARE_THREAD_LIFE: Duration = Duration::from_millis(50);
/// How long what is still under way after the drain has to end.
const LAST_WAIT: Duration = Duration::from_secs(2);

/// Serves until a signal, and returns after the drain. `caller_bytes` is memory that the rest of the
/// process needs.
pub fn serve(settings: Settings, caller_bytes: u64) -> Result<()> {
    // Whatever can be refused without a model is refused before a download.
    settings.model()?;
    let access = Access::new(&settings.server)?;
    let state_dir = settings.state_dir()?;
    let files = queuellm_base::disk::allow_many_files();
    let starting = Capacity::of(&settings, 0, files);
    let state = Arc::new(State::new(settings.server.clone(), access, starting));

    let observed = Arc::downgrade(&state);
    metrics::observe_engine(move || reading(&*observed.upgrade()?));

    let cannot_start = |error| failed!("cannot start the server's threads: {error}");
    let signalled = signals::watch().map_err(cannot_start)?;
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .worker_threads(ASYNC_THREADS)
        .thread_keep_alive(SPARE_THREAD_LIFE)
        .thread_name("grpc")
        .enable_all()
        .build()
        .map_err(cannot_start)?;
    let outcome = runtime.block_on(async {
        let middleware = FrontEnd::Grpc(Arc::new(Middleware::new(&state)?));
        let mut front_ends = vec![(listen(&state.settings.listen, "listening").await?, middleware)];
        if let Some(address) = &state.settings.http {
            let front_end = FrontEnd::Http(Arc::new(http::FrontEnd::new(&state)));
            front_ends.push((listen(address, "listening for HTTP").await?, front_end));
        }

        tokio::spawn(refusals::summarise_periodically());
        // A plain thread, which a signal during a long download need not wait for.
        let (done, loading) = oneshot::channel();
        std::thread::Builder::new()
            .name("start".into())
            .spawn(move || done.send(load(&settings, &state_dir, caller_bytes, files)).is_ok())
            .map_err(cannot_start)?;
        connections::serve(
            front_ends,
            &state,
            starting.sockets,
            run_until_drained(&state, loading, signalled),
        )
        .await
    });
    runtime.shutdown_timeout(LAST_WAIT);
    refusals::summarise();
    outcome
}

async fn listen(address: &Address, announcement: &str) -> Result<Listener> {
    let cannot_listen = |error| bad_input!("cannot listen on {address}: {error}");
    let listener = Listener::bind(address).await.map_err(cannot_listen)?;
    tracing::info!("{announcement} on {}", listener.address().map_err(cannot_listen)?);
    Ok(listener)
}

fn load(
    settings: &Settings,
    state_dir: &Path,
    caller_bytes: u64,
    files: usize,
) -> Result<Arc<Loaded>> {
    // Only a folder that exists can be marked as in use. The server also works without one.
    let _ = queuellm_base::disk::create_folder(state_dir);
    let mut engine_settings = settings.engine()?;
    engine_settings.served_name = settings.server.model_name.clone();
    engine_settings.caller_bytes = caller_bytes + memory::FIXED_BYTES;
    engine_settings.grammars =
        registry::preloaded_sources(&settings.server, settings.memory_budget());
    let engine = Arc::new(Engine::start(engine_settings)?);
    let grammars = Arc::new(Registry::open(&engine, &settings.server, state_dir)?);
    let capacity = Capacity::of(settings, engine.ledger().available(), files);
    engine.limit_queue(capacity.queue);
    let retention = Duration::from_secs(settings.server.retention_seconds.get().into());
    let registry = Arc::clone(&grammars);
    let find_grammar = Box::new(move |id: &str| registry.source_with_id(id));
    let durables = DurableRequests::open(Arc::clone(&engine), find_grammar, state_dir, retention);
    let hosting = HostedSettings {
        max_file_bytes: u64::from(settings.server.max_file_mib.get()) * MIB,
        quota_bytes: u64::from(settings.server.file_quota_mib) * MIB,
        retention,
        limits: Limits { queue_depth: capacity.queue.depth / 2, ..settings.limits() },
    };
    let hosted = Hosted::new(Arc::clone(&engine), state_dir, hosting);
    Ok(Arc::new(Loaded { engine, grammars, durables, hosted, capacity }))
}

fn reading(state: &State) -> Option<EngineReading> {
    let Loaded { engine, durables, .. } = state.loaded()?;
    let status = engine.status();
    let [prompt_tokens, output_tokens] = status.activity.tokens;
    Some(EngineReading {
        is_ready: state.health() == Lifecycle::Ready,
        durable: durables.count() as u64,
        queue_wait: engine.queue_wait().unwrap_or_default(),
        compute_share: status.activity.compute_share().unwrap_or_default(),
        prompt_tokens,
        output_tokens,
        queued: status.queued as u64,
        running: status.running as u64,
        memory_budget: status.memory_budget,
        memory_resident: status.memory_resident,
        memory_reserved: status.memory_reserved,
        pinned_bytes: status.pinned_bytes,
        kv_resident_bytes: status.kv_resident_bytes,
        kv_spilled_bytes: status.kv_spilled_bytes,
        read_rate: status.read_rate as u64,
        passes: status.passes,
        bytes_read: status.bytes_read,
    })
}

/// Takes the server from starting to drained. It listens throughout, so that Health can say so.
async fn run_until_drained(
    state: &State,
    loading: oneshot::Receiver<Result<Arc<Loaded>>>,
    mut signalled: oneshot::Receiver<()>,
) -> Result<()> {
    let loaded = tokio::select! {
        loaded = loading => loaded.map_err(|_| failed!("the engine crashed while starting"))??,
        _ = &mut signalled => return Ok(()),
    };
    state.become_ready(Arc::clone(&loaded));
    let (engine, info) = (&loaded.engine, loaded.engine.info());
    let Capacity { queue, connections, .. } = loaded.capacity;
    tracing::info!("up to {} requests may wait, on up to {connections} connections", queue.depth);
    tracing::info!(model = ?info.source, backend = info.backend, io = info.io_mode, "ready");

    let admit = http::admission(state.settings.clone(), Arc::clone(&loaded));
    tokio::select! {
        _ = signalled => {}
        _ = loaded.durables.maintain() => {}
        _ = loaded.hosted.maintain(admit) => {}
    }
    state.begin_drain();
    let _ = timeout(LAST_WAIT, loaded.hosted.pause_all()).await;
    engine.drain();
    let seconds = state.settings.drain_seconds;
    tracing::info!("draining for up to {seconds} s; a second signal stops at once");
    if timeout(Duration::from_secs(seconds.into()), state.idle()).await.is_err() {
        tracing::warn!("the drain is over, so the requests that are left fail");
    }
    engine.stop();
    let _ = timeout(LAST_WAIT, loaded.durables.pause_all()).await;
    let _ = timeout(LAST_WAIT, state.idle()).await;
    Ok(())
}
