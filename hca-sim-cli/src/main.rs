//! The `hca-sim` program.

fn main() -> std::process::ExitCode {
    hca_sim_cli::__private::main()
}
