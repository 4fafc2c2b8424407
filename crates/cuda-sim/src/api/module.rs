//! Modules, their functions, and launches.

use super::pointers::{In, Out};
use crate::driver::{Call, End, Function, Handle, Module, Work};
use crate::error::{Code, Result, bail, ensure};
use crate::gpu::{Dimensions, Launch};
use crate::memory::{Accessor, Kind, Physical};
use crate::ptx::{self, Kernel, Program, image};
use std::ffi::c_char;
use std::sync::Arc;

/// What a block may use without opting in to more.
const SHARED_BYTES: usize = 48 << 10;
/// What every driver and GPU accepts.
const PARAMETER_BYTES: usize = 4096;
const LOCAL_BYTES: usize = 512 << 10;

struct Loader<'a> {
    call: &'a mut Call,
    owner: Accessor,
    variables: Vec<(String, u64, usize)>,
}

impl ptx::Globals for Loader<'_> {
    fn allocate(&mut self, name: &str, bytes: usize) -> Result<u64> {
        let gpu = self.owner.gpu;
        let memory = Physical::new(gpu, bytes.max(1), true, &self.call.usage[gpu])?;
        let address = self.call.system.memory.place(bytes, Kind::Variable(memory), self.owner)?;
        self.variables.push((name.to_owned(), address, bytes));
        Ok(address)
    }

    fn initialise(&mut self, address: u64, contents: &[u8]) -> Result {
        self.call.copy(&End::Known(address), &End::Staged(contents.into()), contents.len())
    }
}

fn load_text(call: &mut Call, text: &str) -> Result<Handle> {
    let owner = call.current_when_idle()?;
    let known = call.programs.get(text).cloned();
    let mut loader = Loader { call, owner, variables: Vec::new() };
    let program = known.map_or_else(|| ptx::link(ptx::parse(text)?, &mut loader).map(Arc::new), Ok);
    let Loader { variables, .. } = loader;
    let program =
        program.and_then(|program| check_program(call, owner, &program).map(|()| program));
    let program = program.inspect_err(|_| unload_variables(call, &variables))?;
    if variables.is_empty() {
        call.programs.insert(text.to_owned(), program.clone());
    }
    Ok(call.modules.insert(Module { context: owner.context, program, variables }))
}

fn check_program(call: &Call, device: Accessor, program: &Program) -> Result {
    let (Program { version, target, .. }, sm) = (program, call.gpu(device).sm);
    // CUDA 12.2 brought PTX 8.2, and so on; some releases brought none, so this is generous.
    let driver = call.settings.driver_version as u32;
    let newest = (driver / 1000 - 4) * 10 + driver % 1000 / 10;
    ensure!(
        *version <= newest,
        UNSUPPORTED_PTX_VERSION,
        "driver {driver} cannot read PTX {}.{}",
        version / 10,
        version % 10
    );
    ensure!(*target <= sm, NO_BINARY_FOR_GPU, "PTX for sm_{target} cannot run on sm_{sm}");
    for kernel in &program.kernels {
        for (what, bytes, most) in [
            ("parameters", kernel.parameter_bytes(), PARAMETER_BYTES),
            ("shared memory", kernel.shared_bytes, SHARED_BYTES),
            ("local memory", kernel.needs.local_bytes, LOCAL_BYTES),
        ] {
            let name = &kernel.name;
            ensure!(bytes <= most, INVALID_PTX, "{name} has {bytes} bytes of {what}, over {most}");
        }
    }
    Ok(())
}

fn unload_variables(call: &mut Call, variables: &[(String, u64, usize)]) {
    call.unmap(|region| variables.iter().any(|&(_, address, _)| address == region.start));
}

pub(super) fn load_image(call: &mut Call, image: &In<c_char>) -> Result<Handle> {
    match image.get()? as u8 {
        // A cubin. No fault of the program's, which may go on to its PTX as it would on another GPU.
        0x7f => Err(Code::NO_BINARY_FOR_GPU.quietly()),
        0x50 => {
            let (bytes, device) = (image.cast::<u8>(), call.current()?);
            let binary = bytes.all(image::fat_bytes(&bytes.all(image::FAT_HEADER_BYTES)?)?)?;
            load_text(call, image::fat_ptx(&binary, call.gpu(device).sm)?)
        }
        _ => load_text(call, image.text()?),
    }
}

pub(super) fn load(call: &mut Call, module: Out<Handle>, image: In<c_char>) -> Result {
    module.set(0)?;
    module.set(load_image(call, &image)?)
}

/// The options tune a compiler that is not here. Its logs stay as they were.
pub(super) fn load_with_options(
    call: &mut Call,
    module: Out<Handle>,
    image: In<c_char>,
    _count: u32,
    _names: usize,
    _values: usize,
) -> Result {
    load(call, module, image)
}

pub(super) fn unload(call: &mut Call, handle: Handle) -> Result {
    let context = call.modules.get(handle)?.context;
    call.synchronise_implicitly(context)?;
    let module = call.modules.remove(handle)?;
    call.functions.retain(|function| function.module != handle);
    unload_variables(call, &module.variables);
    Ok(())
}

/// Loading is lazy, so the first request for a function is what waits for the device.
pub(super) fn find_function(call: &mut Call, module: Handle, name: &str) -> Result<Handle> {
    let Module { context, ref program, .. } = *call.modules.get(module)?;
    let Some(kernel) = program.kernels.iter().position(|kernel| kernel.name == name) else {
        bail!(NOT_FOUND, "the module has no kernel {name}");
    };
    let max_dynamic_shared_bytes = SHARED_BYTES - program.kernels[kernel].shared_bytes;
    if let Some(known) = call.functions.find(|f| f.module == module && f.kernel == kernel) {
        return Ok(known);
    }
    call.relaxed(|call| call.synchronise_implicitly(context))?;
    Ok(call.functions.insert(Function { context, module, kernel, max_dynamic_shared_bytes }))
}

pub(super) fn function(
    call: &mut Call,
    function: Out<Handle>,
    module: Handle,
    name: In<c_char>,
) -> Result {
    function.set(find_function(call, module, name.text()?)?)
}

pub(super) fn load_function(call: &mut Call, function: Handle) -> Result {
    call.functions.get(function).map(drop)
}

pub(super) fn find_variable(call: &Call, module: Handle, name: &str) -> Result<(u64, usize)> {
    match call.modules.get(module)?.variables.iter().find(|(known, ..)| known == name) {
        Some(&(_, address, bytes)) => Ok((address, bytes)),
        None => bail!(NOT_FOUND, "the module has no variable {name}"),
    }
}

pub(super) fn variable(
    call: &mut Call,
    address: Out<u64>,
    bytes: Out<usize>,
    module: Handle,
    name: In<c_char>,
) -> Result {
    let (start, size) = find_variable(call, module, name.text()?)?;
    address.set_if_wanted(start);
    bytes.set_if_wanted(size);
    Ok(())
}

fn resolve(call: &Call, handle: Handle) -> Result<(&Function, &Arc<Program>, &Kernel)> {
    let function = call.functions.get(handle)?;
    let program = &call.modules.get(function.module)?.program;
    Ok((function, program, &program.kernels[function.kernel]))
}

pub(super) fn attribute(
    call: &mut Call,
    value: Out<i32>,
    attribute: u32,
    function: Handle,
) -> Result {
    let (function, program, kernel) = resolve(call, function)?;
    value.set(match attribute {
        0 => kernel.max_threads.unwrap_or(1024),
        1 => kernel.shared_bytes,
        3 => kernel.needs.local_bytes,
        // NUM_REGS: the most with which the largest block fits.
        4 => (65536 / kernel.max_threads.unwrap_or(1024).max(1)).min(255),
        5 | 6 => program.target as usize,
        8 => function.max_dynamic_shared_bytes,
        2 | 7 | 9..=15 => 0,
        _ => bail!(INVALID_VALUE, "there is no function attribute {attribute}"),
    } as i32)
}

pub(super) fn set_attribute(call: &mut Call, handle: Handle, attribute: u32, value: i32) -> Result {
    let (function, _, kernel) = resolve(call, handle)?;
    let most = call.gpu(call.usable(function.context)?).shared_bytes() - kernel.shared_bytes;
    match attribute {
        8 => {
            ensure!(
                value as usize <= most,
                INVALID_VALUE,
                "at most {most} bytes of dynamic shared memory fit"
            );
            call.functions.get_mut(handle).map(|f| f.max_dynamic_shared_bytes = value as usize)
        }
        // PREFERRED_SHARED_MEMORY_CARVEOUT is a hint.
        9 => Ok(()),
        _ => bail!(NOT_SUPPORTED, "setting function attribute {attribute} is not simulated"),
    }
}

pub(super) fn occupancy(
    call: &mut Call,
    blocks: Out<i32>,
    function: Handle,
    threads: i32,
    shared_bytes: usize,
) -> Result {
    let (function, _, kernel) = resolve(call, function)?;
    let fits = threads as usize <= kernel.max_threads.unwrap_or(1024);
    blocks.set((fits && shared_bytes <= function.max_dynamic_shared_bytes).into())
}

/// `CUlaunchConfig`, up to its attributes.
#[repr(C)]
pub(super) struct Configuration {
    pub grid: [u32; 3],
    pub block: [u32; 3],
    pub shared_bytes: u32,
    pub stream: Handle,
}

#[repr(C)]
pub(super) struct ConfigurationWithAttributes {
    plain: Configuration,
    /// Each is 72 bytes, and starts with its id.
    attributes: In<[u32; 18]>,
    count: u32,
}

#[expect(clippy::too_many_arguments, reason = "CUDA's signature")]
pub(super) fn launch(
    call: &mut Call,
    function: Handle,
    grid_x: u32,
    grid_y: u32,
    grid_z: u32,
    block_x: u32,
    block_y: u32,
    block_z: u32,
    shared_bytes: u32,
    stream: Handle,
    arguments: In<In<u8>>,
    extra: In<In<u8>>,
) -> Result {
    let (grid, block) = ([grid_x, grid_y, grid_z], [block_x, block_y, block_z]);
    start(call, &Configuration { grid, block, shared_bytes, stream }, function, &arguments, &extra)
}

pub(super) fn launch_with_attributes(
    call: &mut Call,
    configuration: In<ConfigurationWithAttributes>,
    function: Handle,
    arguments: In<In<u8>>,
    extra: In<In<u8>>,
) -> Result {
    let ConfigurationWithAttributes { plain, attributes, count } = configuration.get()?;
    for index in 0..count as usize {
        // IGNORE, and hints: cache policy, cluster scheduling, overlap, priority, memory domains.
        let id = attributes.cast::<u32>().at(18 * index)?;
        let is_hint = matches!(id, 0 | 1 | 5 | 6 | 8..=10 | 14);
        ensure!(is_hint, NOT_SUPPORTED, "launch attribute {id} is not simulated");
    }
    start(call, &plain, function, &arguments, &extra)
}

pub(super) fn start(
    call: &mut Call,
    configuration: &Configuration,
    function: Handle,
    arguments: &In<In<u8>>,
    extra: &In<In<u8>>,
) -> Result {
    let (accessor, stream) = (call.current()?, call.stream(configuration.stream)?);
    let (function, program, kernel) = resolve(call, function)?;
    let is_at_home = [function.context, call.streams.get(stream)?.context] == [accessor.context; 2];
    ensure!(is_at_home, INVALID_HANDLE, "the function or the stream is not the current context's");
    let (grid, block) = (Dimensions(configuration.grid), Dimensions(configuration.block));
    let grid_fits = grid.volume() > 0 && grid.0[0] < 1 << 31 && grid.0[1].max(grid.0[2]) < 1 << 16;
    ensure!(grid_fits, INVALID_VALUE, "no grid can be {:?}", grid.0);
    let most = kernel.max_threads.unwrap_or(1024).min(1024);
    let block_fits = (1..=most).contains(&block.volume()) && block.0[2] <= 64;
    ensure!(
        block_fits,
        INVALID_VALUE,
        "a block of {:?} threads, where {most} is the most",
        block.0
    );
    let (dynamic_shared_bytes, most) =
        (configuration.shared_bytes as usize, function.max_dynamic_shared_bytes);
    ensure!(
        dynamic_shared_bytes <= most,
        INVALID_VALUE,
        "{dynamic_shared_bytes} bytes of dynamic shared memory, where {most} is the most"
    );
    let arguments = gather_arguments(kernel, arguments, extra)?;
    let (program, kernel) = (program.clone(), function.kernel);
    let launch = Launch { program, kernel, accessor, grid, block, dynamic_shared_bytes, arguments };
    call.enqueue(stream, Work::Kernel(Arc::new(launch))).map(drop)
}

fn gather_arguments(kernel: &Kernel, each: &In<In<u8>>, extra: &In<In<u8>>) -> Result<Vec<u64>> {
    let size = kernel.parameter_bytes();
    let mut words = vec![0; size.div_ceil(8)];
    let bytes: &mut [u8] = bytemuck::cast_slice_mut(&mut words);
    if extra.is_null() {
        for (index, range) in kernel.parameters.iter().enumerate() {
            bytes[range.clone()].copy_from_slice(&each.at(index)?.all(range.len())?);
        }
        return Ok(words);
    }
    ensure!(each.is_null(), INVALID_VALUE, "both kernelParams and extra are given");
    let (mut buffer, mut given) = (None, 0);
    for index in (0..).step_by(2) {
        match extra.at(index)?.address() {
            0 => break,
            1 => buffer = Some(extra.at(index + 1)?),
            2 => given = extra.at(index + 1)?.cast::<usize>().get()?,
            key => bail!(INVALID_VALUE, "{key:#x} is not a key of extra"),
        }
    }
    ensure!(
        given == size,
        INVALID_VALUE,
        "{given} bytes of arguments, where {} takes {size}",
        kernel.name
    );
    let buffer = buffer.ok_or_else(|| Code::INVALID_VALUE.because("extra has no buffer"))?;
    bytes[..size].copy_from_slice(&buffer.all(size)?);
    Ok(words)
}
