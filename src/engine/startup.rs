//! Starts the worker: opens the models, divides the budget, and refuses what cannot work before
//! any long work begins.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::rc::Rc;
use std::sync::{Arc, mpsc};
use std::thread::JoinHandle;

use parking_lot::{Condvar, Mutex};

use super::choice::{Chosen, open_backend};
use super::costs::RequestCosts;
use super::device::DevicePlan;
use super::pace::Pace;
use super::queue::Queue;
use super::scratch::{SMALLEST, Scratch};
use super::shared::{Mode, Shared};
use super::speculation::{DraftModel, Speculator};
use super::validate::Intake;
use super::worker::Worker;
use super::{EngineSettings, Failure, ModelInfo, Request};
use crate::backend::Backend;
use crate::checkpoint::Checkpoint;
use crate::error::{Error, Result, bad_input, failed};
use crate::kv::Pool;
use crate::memory::{Bytes, Ledger, MIB, Shortfall, system};
use crate::model::Blueprint;
use crate::stream::{Streamer, StreamerSettings, WeightFiles};
use crate::text::{TokenId, Tokenizer};

/// Stacks, and what the allocator holds back, beyond what is measured at the start.
const UNTRACKED_BYTES: u64 = 4 * MIB;
/// Sampling's copies of one row of logits, for each token of the vocabulary.
const SAMPLING_BYTES: u64 = 48;
/// With no request known, the budget must hold one of this many tokens.
const TOKENS_TO_START: usize = 128;

/// The backend lives on the worker's thread from first to last, as some devices require.
pub fn spawn(
    settings: EngineSettings,
    request: Option<Request>,
) -> Result<(Arc<Shared>, JoinHandle<()>)> {
    let (report, started) = mpsc::sync_channel(1);
    let thread = std::thread::Builder::new()
        .name("engine".into())
        .spawn(move || match open_backend(&settings) {
            Ok(Chosen::Cpu(cpu)) => serve(build(cpu, settings, request), &report),
            Ok(Chosen::Cuda(cuda)) => serve(build(*cuda, settings, request), &report),
            Err(error) => drop(report.send(Err(error))),
        })
        .map_err(|cause| failed!("cannot start the engine's thread: {cause}"))?;
    let shared =
        started.recv().map_err(|_| failed!("the engine failed while it was starting"))??;
    Ok((shared, thread))
}

/// Runs the worker, and however that ends, leaves no request waiting and no healthy look.
fn serve<B: Backend>(built: Result<Worker<B>>, report: &mpsc::SyncSender<Result<Arc<Shared>>>) {
    let mut worker = match built {
        Ok(worker) => worker,
        Err(error) => return drop(report.send(Err(error))),
    };
    let shared = Arc::clone(&worker.shared);
    let _ = report.send(Ok(Arc::clone(&shared)));
    let failure = match catch_unwind(AssertUnwindSafe(|| worker.run())) {
        Ok(()) => Failure::Stopped,
        Err(_) => {
            let fault = "the engine's thread has died";
            shared.gauges.lock().fault = Some(fault.into());
            Failure::Engine(fault.into())
        }
    };
    shared.advance_to(Mode::Stopped);
    let waiting = shared.queue.lock().take_all();
    waiting.for_each(|waiting| waiting.outbox.fail(failure.clone()));
    drop(worker);
    shared.files.close();
    shared.ledger.set_yielding(0);
    shared.gauges.lock().running = 0;
}

fn build<B: Backend>(
    backend: B,
    mut settings: EngineSettings,
    request: Option<Request>,
) -> Result<Worker<B>> {
    let backend = Rc::new(backend);
    // The free space is looked at once, so that admission and the spill file agree.
    let spill_quota = *settings.kv.spill_quota.insert(settings.kv.spill_quota());
    let (checkpoint, text) = Checkpoint::open(&settings.model)?;
    let target = Blueprint::exact(Rc::clone(&backend), checkpoint, settings.kv_type)?;
    let Checkpoint { config, sampling, .. } = &target.checkpoint;
    let intake = Intake {
        tokenizer: Tokenizer::load(text)?,
        limits: settings.limits,
        defaults: sampling.clone(),
        context: config.context,
        vocab: config.vocab,
    };
    let draft = open_draft(&backend, &settings, &intake.tokenizer)?;
    let files = WeightFiles::open(&target.checkpoint.files, settings.io, settings.max_read_rate)?;
    let files = Arc::new(files);

    let least_kv = target.kv.least_resident_bytes(TOKENS_TO_START.min(config.context), spill_quota);
    let device = DevicePlan::new(&*backend, &target, draft.as_ref(), least_kv)?;
    let scratch_bytes = match device {
        Some(_) => target.widths.host_bytes(SMALLEST),
        None => target.workspace_bytes(SMALLEST),
    };
    let fixed_bytes = system::baseline_bytes()
        + UNTRACKED_BYTES
        + settings.caller_bytes
        + SAMPLING_BYTES * config.vocab as u64
        + target.fixed_bytes()
        + Streamer::<B::Buffer>::firm_bytes(&target.plan);
    let draft_bytes = draft.as_ref().map_or(0, DraftModel::bytes);
    let token_len = |token| intake.tokenizer.token_bytes(token as TokenId).len();
    let costs = RequestCosts {
        fixed: fixed_bytes + scratch_bytes + draft_bytes + target.kv.buffer_bytes(),
        kv: target.kv,
        spill_quota,
        device_kv: device.as_ref().map(|device| device.kv_bytes),
        // A stray byte becomes a three-byte replacement character.
        longest_token_bytes: 2
            + (0..intake.tokenizer.vocab_size()).map(token_len).max().unwrap_or(1),
    };
    let ledger = Ledger::new(settings.memory.unwrap_or_else(system::default_budget));
    check_budget(&costs, &intake, ledger.limit(), request, draft.is_some())?;
    let unplanned = |shortfall: Shortfall| failed!("cannot start: {shortfall}");
    let fixed_memory = ledger.reserve(fixed_bytes).map_err(unplanned)?;
    let working = device.as_ref().map_or(&ledger, |device| &device.working);
    let scratch_memory = working.reserve(target.workspace_bytes(SMALLEST)).map_err(unplanned)?;
    let scratch_on_host = device.as_ref().map(|_| ledger.reserve(scratch_bytes));
    let scratch_on_host = scratch_on_host.transpose().map_err(unplanned)?;

    let draft_memory = ledger.reserve(draft_bytes).map_err(unplanned)?;
    let is_on_device = device.as_ref().is_some_and(|device| device.holds_draft);
    let draft =
        draft.map(|draft| DraftModel::new(draft, &settings, working, is_on_device, draft_memory));
    let draft = draft.transpose()?;
    let info = ModelInfo {
        name: settings.model_name.clone(),
        fingerprint: target.checkpoint.fingerprint.clone(),
        numerics_id: backend.numerics_id(settings.kv_type),
        backend: B::NAME,
        io_mode: files.mode(),
        layers: config.layers,
        context: config.context,
        weight_bytes: target.plan.total_bytes(),
    };
    let identity = format!("{} {}", info.fingerprint, info.numerics_id);
    let pool =
        Pool::new(backend.clone(), target.kv, &settings.kv, &identity, files.clone(), &ledger)?;
    pool.borrow_mut().hold_stacks_in(working);
    let cycle_bytes = target.plan.cycle_bytes();
    let streaming = StreamerSettings {
        allocator: backend.buffer_allocator(),
        read_ahead: settings.read_ahead,
        device: backend.device_memory(),
    };
    let streamer = Streamer::start(target.plan.clone(), files.clone(), ledger.clone(), streaming)?;
    let model = target.build(&files, Arc::clone(&streamer)).inspect_err(|_| streamer.close())?;
    let speculator =
        (!settings.no_speculation).then(|| Speculator::new(draft, settings.draft_nodes, &ledger));
    let readers = Arc::clone(&streamer);
    let shared = Arc::new(Shared {
        info,
        intake,
        costs,
        ledger,
        device,
        files,
        queue: Mutex::new(Queue::new(settings.limits.queue_depth)),
        arrived: Condvar::new(),
        mode: Mutex::new(Mode::Open),
        gauges: Mutex::default(),
        interrupt: Box::new(move || readers.close()),
    });
    let idler = Arc::downgrade(&shared);
    shared.ledger.announce_waiters(move || idler.upgrade().iter().for_each(|it| it.wake_worker()));
    Ok(Worker {
        shared,
        running: Vec::new(),
        parked: Vec::new(),
        pool,
        streamer,
        cycle_bytes,
        scratch: Scratch::new(backend, model.widths, scratch_memory, scratch_on_host),
        pace: Pace::new(target.plan.touched_bytes(1), settings.max_read_rate),
        speculator,
        sampling_row: vec![0.0; model.config.vocab],
        model,
        settings,
        _fixed_memory: fixed_memory,
    })
}

fn open_draft<B: Backend>(
    backend: &Rc<B>,
    settings: &EngineSettings,
    tokenizer: &Tokenizer,
) -> Result<Option<Blueprint<B>>> {
    let Some(path) = settings.draft.as_ref().filter(|_| !settings.no_speculation) else {
        return Ok(None);
    };
    let (checkpoint, text) = Checkpoint::open(path)?;
    tokenizer.check_draft(text)?;
    Blueprint::approximate(Rc::clone(backend), checkpoint, settings.kv_type).map(Some)
}

/// Refuses a budget that is too small, with the smallest one that works.
fn check_budget(
    costs: &RequestCosts,
    intake: &Intake,
    budget: u64,
    request: Option<Request>,
    has_draft: bool,
) -> Result<(), Error> {
    // What is wrong with the request itself is reported when it is submitted.
    let checked = request.and_then(|request| intake.check(request).ok());
    let tokenizing = checked.as_ref().map_or(0, |checked| intake.working_bytes(checked));
    let (running, work) = match checked.and_then(|checked| intake.tokenize(checked).ok()) {
        Some(job) => (costs.total(&job), costs.describe(&job)),
        None => {
            let tokens = TOKENS_TO_START.min(intake.context);
            (
                costs.kv.least_resident_bytes(tokens, costs.spill_quota) + MIB,
                format!("a request of {tokens} tokens"),
            )
        }
    };
    // Loading the tokenizer may have taken more than anything later will.
    let loading = system::peak_resident_bytes().saturating_sub(costs.fixed);
    let needed = running.max(tokenizing).max(loading);
    if costs.fixed + needed <= budget {
        return Ok(());
    }
    Err(bad_input!(
        "the memory budget of {} is too small for this model{} and {work}; the smallest that works is {}",
        Bytes(budget),
        if has_draft { ", its draft" } else { "" },
        costs.smallest_budget(needed),
    ))
}
