//! Every build, test and benchmark chore, run as `cargo xtask CHORE`.

mod bench;
mod compare;
mod debian;
mod dist;
mod gpu_bundle;
mod install;
mod overhead;
mod package;
mod ptx;
mod rdma;
mod release;
mod shell;
mod sim;
mod soak;
mod test;
mod tools;
mod torch;
mod verbs;
mod wheel;

use clap::Parser;

#[derive(Parser)]
#[command(name = "cargo xtask", bin_name = "cargo xtask")]
enum Chore {
    /// Build, then run a checked all-reduce sweep on this machine's GPUs, else its cores
    Bench(bench::Args),
    /// Install what the tests need, then run format, clippy and all tests
    Test(test::Args),
    /// Install the wheel and the packages, and test them from outside the checkout
    TestInstalled(test::installed::Args),
    /// Make a release build in dist/
    Dist(dist::Args),
    /// Build, then install the library, plugins, headers and command under a prefix
    Install(install::Args),
    /// Make the Python wheel in dist/wheels/
    Wheel(wheel::Args),
    /// Make the tarball and the .deb in dist/packages/
    Package(package::Args),
    /// Run a command with simulated GPUs behind libcuda.so.1
    Sim(sim::Args),
    /// Run the IB plugin's tests, or a command, in a VM with Soft-RoCE
    Rdma(rdma::Args),
    /// Write dist/gpu-bundle/, the checks and benchmarks to carry to a real GPU
    GpuBundle(gpu_bundle::Args),
    /// Compile the CUDA kernels to the committed PTX
    Ptx(ptx::Args),
    /// Time Ferrule beside its peers, interleaved in one run
    Compare(compare::Args),
    /// Kill a random rank 200 times, check what the others make of it, and report the times
    Soak(soak::Args),
    /// Time a small all-reduce with and without the always-on checks
    Overhead(overhead::Args),
    /// Time each algorithm, aggregators and Open MPI on hosts made of namespaces
    Cluster(compare::cluster::Args),
}

fn main() -> anyhow::Result<()> {
    match Chore::parse() {
        Chore::Bench(args) => bench::run(args),
        Chore::Test(args) => test::run(args),
        Chore::TestInstalled(args) => test::installed::run(args),
        Chore::Dist(args) => dist::run(args),
        Chore::Install(args) => install::run(args),
        Chore::Wheel(args) => wheel::run(args),
        Chore::Package(args) => package::run(args),
        Chore::Sim(args) => sim::run(args),
        Chore::Rdma(args) => rdma::run(args),
        Chore::GpuBundle(args) => gpu_bundle::run(args),
        Chore::Ptx(args) => ptx::run(args),
        Chore::Compare(args) => compare::run(args),
        Chore::Soak(args) => soak::run(args),
        Chore::Overhead(args) => overhead::run(args),
        Chore::Cluster(args) => compare::cluster::run(args),
    }
}
