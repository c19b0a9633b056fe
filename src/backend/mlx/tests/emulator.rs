//! The emulator finds the mistakes that it is there to find.

use super::super::dispatch::Dispatcher;
use super::super::kernel::Function;
use super::super::launch::Access;
use super::*;
use queuellm_base::error::Error;

/// Each dispatcher needs a thread of its own.
fn center_with(original: &'static str, changed: &'static str) -> Result<Vec<f32>> {
    std::thread::spawn(move || center_here(original, changed)).join().unwrap()
}

/// Centres a row of 256 ones, by a kernel in which one piece of text is another.
fn center_here(original: &str, changed: &str) -> Result<Vec<f32>> {
    let mlx = Mlx::open().unwrap();
    let mut x = conformance::upload(&mlx, &[1.0; 256], 256);
    let mut launch = mlx.launch(Function::Center);
    launch.pass(x.all(), Access::Update).numbers([x.cols]);
    (launch.groups, launch.threads) = ([1; 3], 64);
    launch.seal();

    let mut source = launch.kernel.source();
    assert!(source.header.contains(original), "{original}");
    source.header = source.header.replace(original, changed);
    source.name += &String::from_iter(changed.bytes().map(|byte| format!("{byte:x}")));
    let mut dispatcher = Dispatcher::new(&mlx.progress.arrays, usize::MAX);
    dispatcher.substitute(launch.kernel.clone(), source);
    dispatcher.send(vec![launch]).map_err(Error::from)?.eval().unwrap();
    Ok(x.values().to_vec())
}

#[test]
fn a_wrong_kernel_is_a_failure_that_names_its_mistake() {
    assert_eq!(center_with("x[col] -= mean", "x[col] -= 3.0f * mean"), Ok(vec![-2.0; 256]));
    for (original, changed, mistake) in [
        ("\nshare();", "\nsum += 0.0f;", "before it is written"),
        (
            "\nreturn total;",
            "\nsums.of_simdgroup[l.simdgroup] = total; return total;",
            "no barrier",
        ),
        ("\nshare();", "\nif (l.simdgroup == 0) share(); else return 0.0f;", "only some threads"),
        ("sum += x[col]", "sum += x[col + 1]", "a read is outside"),
        ("x[col] -= mean", "x[col + 1] = mean", "a write is outside"),
        ("sum += x[col]", "sum += ((device float2*)(x + 1))->x", "not aligned"),
        ("sum += x[col]", "sum += fmax(x[col], 0)", "does not compile"),
    ] {
        let error = center_with(original, changed).unwrap_err().to_string();
        assert!(error.contains(mistake), "{changed}: {error}");
    }
}
