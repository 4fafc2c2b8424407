//! Loading and launching kernels.

use crate::sys::Handle;
use crate::{Context, Result, StreamHandle};
use std::ffi::{CStr, c_void};
use std::ptr;
use std::sync::Arc;

/// Kernels loaded into a context.
pub struct Module {
    context: Context,
    handle: Handle,
}

impl Module {
    /// Compiles and loads PTX.
    pub fn load(context: &Context, ptx: &CStr) -> Result<Arc<Self>> {
        // SAFETY: the image is a C string.
        unsafe { Self::load_image(context, ptx.to_bytes_with_nul()) }
    }

    /// Loads a cubin, which needs no compiling.
    ///
    /// # Safety
    /// `image` must be whole, since the driver is not told its length.
    pub unsafe fn load_image(context: &Context, image: &[u8]) -> Result<Arc<Self>> {
        let (mut handle, image) = (0, image.as_ptr().cast());
        // SAFETY: our caller vouches for the image, and the pointer is to a local.
        context.relaxed(|api| unsafe { api.cuModuleLoadData(&mut handle, image) })?;
        Ok(Arc::new(Self { context: *context, handle }))
    }

    /// Finds a kernel. This also loads it, where the driver would else wait for its first launch.
    pub fn function(self: &Arc<Self>, name: &CStr) -> Result<Function> {
        let mut handle = 0;
        // SAFETY: the name is a C string, and the pointer is to a local.
        self.context.relaxed(|api| unsafe {
            api.cuModuleGetFunction(&mut handle, self.handle, name.as_ptr())
        })?;
        Ok(Function { module: self.clone(), handle })
    }
}

impl Drop for Module {
    fn drop(&mut self) {
        // SAFETY: the handle is a module, and none of its functions is left.
        self.context.release(|api| unsafe { api.cuModuleUnload(self.handle) });
    }
}

/// A kernel that takes one parameter.
#[derive(Clone)]
pub struct Function {
    module: Arc<Module>,
    handle: Handle,
}

impl Function {
    /// Queues the kernel on a one-dimensional grid. The parameter is copied at once.
    ///
    /// # Safety
    /// `T` must be laid out as the kernel's parameter, and what the kernel does with it be sound.
    pub unsafe fn launch<T>(
        &self,
        blocks: u32,
        threads: u32,
        stream: StreamHandle,
        parameter: &T,
    ) -> Result<()> {
        let mut list = [ptr::from_ref(parameter).cast_mut().cast::<c_void>()];
        let (list, extra) = (list.as_mut_ptr(), ptr::null_mut());
        // SAFETY: the driver only reads the parameter; our caller vouches for the rest.
        self.module.context.call(|api| unsafe {
            api.cuLaunchKernel(self.handle, blocks, 1, 1, threads, 1, 1, 0, stream.0, list, extra)
        })
    }
}
