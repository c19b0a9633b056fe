//! Starts the worker: reserves what the memory profile found, and refuses what cannot work before any long
//! work begins.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::rc::Rc;
use std::sync::{Arc, mpsc};
use std::thread::JoinHandle;

use parking_lot::{Condvar, Mutex};

use super::choice::{Chosen, open_backend};
use super::cost_model::CostModel;
use super::grammars::Grammars;
use super::monitor::Monitor;
use super::profile::MemoryProfile;
use super::queue::Queue;
use super::shared::{Mode, Shared};
use super::speculation::{DraftModel, HeadProposer, ModelProposer, Speculator};
use super::worker::{MemoryManager, Runner, SMALLEST, Scratch, Worker};
use super::{EngineSettings, Failure, ModelInfo, Request};
use queuellm_backend::Backend;
use queuellm_base::error::{Result, failed};
use queuellm_base::memory::{Ledger, Shortfall};
use queuellm_cache::Pool;
use queuellm_io::{Streamer, WeightFiles};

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
            #[cfg(mlx)]
            Ok(Chosen::Mlx(mlx)) => serve(build(*mlx, settings, request), &report),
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
    let shared = Arc::clone(worker.shared());
    let _ = report.send(Ok(Arc::clone(&shared)));
    let failure = match catch_unwind(AssertUnwindSafe(|| worker.run())) {
        Ok(()) => Failure::Stopped,
        Err(_) => {
            shared.gauges.lock().fault = Some(Failure::Crashed.to_string());
            Failure::Crashed
        }
    };
    shared.advance_to(Mode::Stopped);
    let waiting = shared.queue.lock().take_all();
    waiting.for_each(|waiting| waiting.sender.fail(failure.clone()));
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
    let profile = MemoryProfile::new(&backend, &mut settings)?;
    // What is wrong with the request itself is reported when it is submitted.
    let checked = request.and_then(|request| profile.processor.check(request).ok());
    let tokenizing = checked.as_ref().map_or(0, |checked| profile.processor.working_bytes(checked));
    let job = checked.and_then(|checked| profile.processor.tokenize(checked).ok());
    let grammars = std::mem::take(&mut settings.grammars);
    let grammar_need = (!grammars.is_empty()).then(|| {
        profile.grammar_gauge().need(grammars.iter().map(|(format, text)| (*format, &**text)))
    });
    drop(grammars);
    profile.check_budget(job.as_ref(), tokenizing, grammar_need)?;
    let numerics_id = profile.numerics_id(&backend, settings.kv_type);
    let MemoryProfile { target, mirrors, draft, head, processor, device, costs, budget, fixed } =
        profile;
    let config = &target.config;
    let files =
        WeightFiles::mirrored(&target.checkpoint, &mirrors, settings.io, settings.max_read_rate)?;
    let (files, ledger) = (Arc::new(files), Ledger::new(budget));

    let unplanned = |shortfall: Shortfall| failed!("cannot start: {shortfall}");
    let fixed_memory = ledger.reserve(fixed.process + fixed.weight_buffers).map_err(unplanned)?;
    let working = device.as_ref().map_or(&ledger, |device| &device.working);
    let scratch_memory = working.reserve(target.workspace_bytes(SMALLEST)).map_err(unplanned)?;
    let scratch_on_host = device.as_ref().map(|_| ledger.reserve(fixed.scratch));
    let scratch_on_host = scratch_on_host.transpose().map_err(unplanned)?;

    let draft_memory = ledger.reserve(fixed.draft).map_err(unplanned)?;
    let is_on_device = device.as_ref().is_some_and(|device| device.holds_draft);
    let draft =
        draft.map(|draft| DraftModel::new(draft, &settings, working, is_on_device, draft_memory));
    let draft = draft.transpose()?;
    let head = head.and_then(Result::ok);
    let head_files = head.as_ref().map(|(it, _)| files.for_head(&it.model.checkpoint, settings.io));
    let head_files = head_files.transpose()?.map(Arc::new);
    let draft_files = draft.as_ref().map(|draft| &draft.files).or(head_files.as_ref());
    let monitor = Monitor::start(&files, draft_files)?;
    let info = ModelInfo {
        name: settings.name_in_replies(),
        source: settings.model_name.clone(),
        fingerprint: target.checkpoint.fingerprint.clone(),
        numerics_id,
        backend: B::NAME,
        io_mode: files.mode(),
        layers: config.layers,
        context: config.context,
        weight_bytes: target.plan.total_bytes() + target.table_bytes(),
    };
    let identity = format!("{} {}", info.fingerprint, info.numerics_id);
    let pool = Pool::new(
        backend.clone(),
        target.kv.clone(),
        &settings.kv,
        &identity,
        files.clone(),
        &ledger,
    )?;
    pool.borrow_mut().hold_blocks_in(working);
    pool.borrow_mut().expire();
    let streaming = settings.streaming(&*backend);
    let streamer = Streamer::start(target.plan.clone(), files.clone(), ledger.clone(), streaming)?;
    let model = target.build(&files, Arc::clone(&streamer)).inspect_err(|_| streamer.close())?;
    let popularity = settings.popularity_file(&info.fingerprint);
    if let Some(shares) = popularity.as_ref().and_then(|file| file.read(&target.plan)) {
        // Only a server has time before its first request.
        let warms_up = !settings.is_offline && !settings.kv.has_one_request && device.is_none();
        streamer.restore_popularity(&shares, warms_up);
    }
    let head = head.zip(head_files).map(|(head, files)| {
        Box::new(HeadProposer::new(head, files, &streamer, [&ledger, working])) as _
    });
    let draft = draft.map(|draft| Box::new(draft) as Box<dyn ModelProposer>).or(head);
    let speculator =
        (!settings.no_speculation).then(|| Speculator::new(draft, settings.draft_nodes, &ledger));
    let readers = Arc::clone(&streamer);
    let shared = Arc::new(Shared {
        info,
        processor,
        costs,
        grammars: Grammars::new(&ledger),
        ledger,
        device,
        files,
        monitor,
        queue: Mutex::new(Queue::new(settings.limits.queue_depth)),
        arrived: Condvar::new(),
        mode: Mutex::new(Mode::Open),
        gauges: Mutex::default(),
        interrupt: Box::new(move || readers.close()),
    });
    let idler = Arc::downgrade(&shared);
    shared.ledger.announce_waiters(move || idler.upgrade().iter().for_each(|it| it.wake_worker()));
    let scratch = Scratch::new(backend, model.widths, scratch_memory, scratch_on_host);
    let memory = MemoryManager::new(Arc::clone(&shared), pool, scratch, &target.plan);
    let cost_model = CostModel::new(target.plan.touched_bytes(1), settings.total_read_cap());
    let runner = Runner::new(Arc::clone(&shared), model, streamer, cost_model, &settings);
    let policy = settings.policy::<B>(&target.plan);
    Ok(Worker::new((shared, settings, policy), memory, runner, speculator, fixed_memory))
}
