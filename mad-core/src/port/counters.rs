//! Counts of everything that a port sends, drops, retries and recovers.

use zerocopy::native_endian::U64;

named! {
    /// Something that a port counts. Read it with [`Port::counter`](crate::Port::counter). Its name
    /// is for logs and statistics, and will not change.
    #[derive(PartialOrd, Ord)]
    pub enum Counter {
        /// Sends accepted from agents.
        SendsAccepted = "sends_accepted",
        /// Those of them that have ended, well or badly.
        SendsEnded = "sends_ended",
        /// MADs that the hardware sent, retries and the port's own included.
        Transmitted = "transmitted",
        /// SMPs delivered to the port's own node without the hardware.
        LocalDeliveries = "local_deliveries",
        /// Requests that had to wait for their agent's limit on open requests.
        Backlogged = "backlogged",
        /// Retries spent, and RMPP segments sent again after a timeout or a send error.
        Retries = "retries",
        /// Requests that ran out of retries without an answer.
        Timeouts = "timeouts",
        /// Sends cancelled, one by one or with their agent.
        Cancelled = "cancelled",
        /// Sends that the hardware failed for a fault of their own.
        SendErrors = "send_errors",
        /// Calls of `post_send` and `post_recv` that the driver refused.
        PostsRefused = "posts_refused",
        /// Times that a QP was taken from SQE back to RTS.
        SqeRecoveries = "sqe_recoveries",
        /// Sends posted again after another send's error flushed them.
        FlushedReposts = "flushed_reposts",
        /// Sends that were flushed and could not be posted again.
        FlushedLost = "flushed_lost",
        /// Calls of `modify_qp`, `open_port`, `query_port` and `poll_cq` that failed.
        DriverErrors = "driver_errors",
        /// Times that a QP was rebuilt through RESET.
        QpRebuilds = "qp_rebuilds",
        /// Times that a QP was given up.
        QpsLost = "qps_lost",
        /// Times that the port was closed and opened again because its completion queue failed.
        PortReopens = "port_reopens",
        /// Datagrams received.
        Received = "received",
        /// Receives that failed or were flushed.
        ReceiveErrors = "receive_errors",
        /// Responses that matched a request.
        ResponsesMatched = "responses_matched",
        /// Requests queued for an agent.
        RequestsDelivered = "requests_delivered",
        /// MADs that the driver's `process_mad` answered or consumed.
        HandledByDriver = "handled_by_driver",
        /// Gets and Sets answered as unsupported.
        UnsupportedReplies = "unsupported_replies",
        /// Directed SMPs that a switch passed on.
        Forwarded = "forwarded",
        /// Long messages rejoined.
        TransfersReceived = "transfers_received",
        /// RMPP transfers refused for want of room, or because their agent has no RMPP.
        TransfersRefused = "transfers_refused",
        /// RMPP transfers, in either direction, that were stopped, aborted or abandoned part-way.
        TransfersAborted = "transfers_aborted",
        /// RMPP segments dropped as repeats, as beyond the window, or as of no known transfer.
        DroppedSegments = "dropped_segments",
        /// Datagrams dropped for their length, version, QP or method.
        DroppedMalformed = "dropped_malformed",
        /// Directed SMPs dropped for their route.
        DroppedBadRoute = "dropped_bad_route",
        /// MADs dropped because `process_mad` failed.
        DroppedByDriver = "dropped_by_driver",
        /// Responses dropped because they matched no request: late, repeated or stray.
        DroppedUnmatched = "dropped_unmatched",
        /// Requests other than Get and Set dropped because no agent claims them.
        DroppedUnclaimed = "dropped_unclaimed",
        /// Requests dropped because their agent's queue was full.
        DroppedOverQuota = "dropped_over_quota",
        /// Requests dropped because they repeat one whose long response is under way.
        DroppedRepeats = "dropped_repeats",
        /// The port's own MADs dropped for want of room, or because they could not be sent.
        DroppedReplies = "dropped_replies",
        /// Completions that named no posted work request.
        StrayCompletions = "stray_completions",
    }
}

record! {
    pub(super) struct Counts([U64; Counter::ALL.len()]);
}

impl Counts {
    #[cfg_attr(target_pointer_width = "64", inline)]
    #[cfg_attr(not(target_pointer_width = "64"), inline(never))]
    pub(super) fn bump(&mut self, counter: Counter) {
        if let Some(count) = self.0.get_mut(counter as usize) {
            count.set(count.get().wrapping_add(1));
        }
    }

    pub(super) fn get(&self, counter: Counter) -> u64 {
        self.0.get(counter as usize).map_or(0, |count| count.get())
    }
}
