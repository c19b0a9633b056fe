fn main() -> std::process::ExitCode {
    queuellm::main()
}
