//! Who runs when: the lock, the work item, the interrupt, and the order of teardown.

use core::fmt;
use core::sync::atomic::{AtomicBool, Ordering};
use core::time::Duration;

use kernel::prelude::*;
use kernel::sync::{new_mutex, Arc, Mutex};

use crate::node::Node;
use crate::os::debugfs::TextFile;
use crate::os::work::{Job, Worker};
use crate::os::{irq, pci};
use crate::platform::LinuxPlatform;

/// What one card's contexts share.
#[pin_data]
pub(crate) struct Adapter {
    /// A mutex, because firmware commands sleep. It is empty before the probe ends and after the
    /// removal begins.
    #[pin]
    node: Mutex<Option<Node<Worker<Adapter>>>>,
    was_interrupted: AtomicBool,
}

impl irq::Handler for Worker<Adapter> {
    /// It takes no lock. A restart frees the interrupt with the mutex held, and so waits for this.
    fn handle(&self) {
        // The work queue orders this store before the run that follows.
        self.was_interrupted.store(true, Ordering::Relaxed);
        self.wake();
    }
}

impl Job for Adapter {
    fn run(&self) -> Option<Duration> {
        let mut node = self.node.lock();
        Some(node.as_mut()?.run(self.was_interrupted.swap(false, Ordering::Relaxed)))
    }
}

impl fmt::Display for Worker<Adapter> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.node.lock().as_ref().map_or(Ok(()), |node| node.write_counters(f))
    }
}

/// A card from its probe to its removal. Dropping it releases every reference to the device.
pub(crate) struct Binding {
    worker: Arc<Worker<Adapter>>,
    _counters: TextFile,
}

impl Binding {
    pub(crate) fn new(device: Arc<pci::Device>) -> Result<KBox<Self>> {
        let adapter = pin_init!(Adapter {
            node <- new_mutex!(None, "Adapter::node"),
            was_interrupted: AtomicBool::new(false),
        });
        let worker = Arc::pin_init(Worker::new(adapter), GFP_KERNEL)?;
        let counters = TextFile::create(device.clone(), worker.clone())?;
        let binding = KBox::new(Self { worker: worker.clone(), _counters: counters }, GFP_KERNEL)?;

        // The node's platform refers back to the worker. `drop` breaks that cycle.
        let node = Node::start(device.clone(), LinuxPlatform::new(device, worker.clone())?)?;
        *worker.node.lock() = Some(node);
        worker.wake();
        Ok(binding)
    }
}

impl Drop for Binding {
    fn drop(&mut self) {
        // From here on neither the timer nor the interrupt starts the job.
        self.worker.stop();
        let node = self.worker.node.lock().take();
        // This closes the ports, stops the card's DMA, frees the interrupt and then the memory.
        drop(node);
        // The file goes last, with the last reference to the device.
    }
}
