fn main() -> anyhow::Result<std::process::ExitCode> {
    stepback::app::main()
}
