//! A work item with a timer. `kernel::workqueue` has neither delays nor a way to cancel.

use core::ops::Deref;
use core::time::Duration;

use kernel::bindings;
use kernel::ffi::c_int;
use kernel::prelude::*;
use kernel::types::Opaque;

use super::ffi;

const ANY_CPU: c_int = bindings::wq_misc_consts_WORK_CPU_UNBOUND as c_int;

/// What a [`Worker`] runs.
pub(crate) trait Job: Send + Sync + 'static {
    /// Runs in a thread that may sleep, and never twice at once. It says when to run next.
    fn run(&self) -> Option<Duration>;
}

/// A job and its `struct delayed_work`, on the system's unbound queue.
///
/// # Invariants
///
/// `work` is initialised with [`Self::execute`], and is neither pending nor running once this is
/// dropped.
#[pin_data(PinnedDrop)]
pub(crate) struct Worker<J: Job> {
    #[pin]
    job: J,
    #[pin]
    work: Opaque<bindings::delayed_work>,
}

// SAFETY: A work item belongs to no thread, and `J` is `Send`.
unsafe impl<J: Job> Send for Worker<J> {}
// SAFETY: The work queue functions may be called from any threads at once, and `J` is `Sync`.
unsafe impl<J: Job> Sync for Worker<J> {}

impl<J: Job> Worker<J> {
    pub(crate) fn new(job: impl PinInit<J>) -> impl PinInit<Self> {
        pin_init!(Self {
            job <- job,
            work <- Opaque::ffi_init(|slot| {
                // SAFETY: The slot is writable, and pinned from here on.
                unsafe { ffi::shim_init_delayed_work(slot, Some(Self::execute)) }
            }),
        })
    }

    /// Has the job run as soon as it can, and once more if it is running. Any context may call it.
    pub(crate) fn wake(&self) {
        // SAFETY: The queue lasts as long as the kernel, and the type's invariant has the work.
        unsafe {
            bindings::mod_delayed_work_on(ANY_CPU, bindings::system_unbound_wq, self.work.get(), 0)
        };
    }

    /// Waits for the job if it is running, and keeps it from ever running again. The caller must
    /// hold no lock that the job takes.
    pub(crate) fn stop(&self) {
        // SAFETY: The type's invariant has the work.
        unsafe { bindings::disable_delayed_work_sync(self.work.get()) };
    }

    /// # Safety
    ///
    /// `work` is the running work item of a `Worker<J>`.
    unsafe extern "C" fn execute(work: *mut bindings::work_struct) {
        // SAFETY: A `delayed_work` holds its `work_struct`, and `Opaque` is transparent. The worker
        // is alive, because its drop waits for this function.
        let this = unsafe {
            let delayed = kernel::container_of!(work, bindings::delayed_work, work);
            &*kernel::container_of!(delayed.cast::<Opaque<bindings::delayed_work>>(), Self, work)
        };
        let Some(delay) = this.job.run() else { return };
        // SAFETY: The conversion has no preconditions, and the rest is as in `wake`. Queueing does
        // nothing to pending work, so it cannot put off a `wake` that came during the run.
        unsafe {
            let (queue, work) = (bindings::system_unbound_wq, this.work.get());
            let jiffies = bindings::__usecs_to_jiffies(super::microseconds(delay));
            bindings::queue_delayed_work_on(ANY_CPU, queue, work, jiffies);
        }
    }
}

impl<J: Job> Deref for Worker<J> {
    type Target = J;

    fn deref(&self) -> &J {
        &self.job
    }
}

#[pinned_drop]
impl<J: Job> PinnedDrop for Worker<J> {
    fn drop(self: Pin<&mut Self>) {
        self.stop();
    }
}
