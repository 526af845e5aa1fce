//! Data between two guests.

use stack_tests::rping_line;

use crate::linux::Linux;

const ADDRESSES: [&str; 2] = ["192.0.2.1", "192.0.2.2"];

pub(crate) fn ipoib_carries_pings(first: &mut Linux, second: &mut Linux) {
    for (linux, address) in [&mut *first, &mut *second].into_iter().zip(ADDRESSES) {
        linux.run(&format!("ip address add {address}/24 dev ib0 && ip link set ib0 up"));
    }
    for (linux, peer) in [second, first].into_iter().zip(ADDRESSES) {
        // Each must first join the broadcast group.
        linux.retry(&format!("ping -c 1 -W 1 {peer}"));
        for len in [56, 20_000] {
            let output = linux.run(&format!("ping -A -c 10 -w 100 -s {len} {peer}"));
            assert!(output.contains("10 packets received, 0% packet loss"), "{output}");
        }
    }
}

/// The programs meet by TCP, so this needs IPoIB to be up.
pub(crate) fn pingpongs_pass(first: &mut Linux, second: &mut Linux) {
    // With -e they sleep on their CQs, and with -c the server checks its buffer.
    for (program, report) in [
        ("ibv_rc_pingpong -e -c -s 20000", "4000000 bytes in"),
        ("ibv_uc_pingpong -e -c -s 20000", "4000000 bytes in"),
        ("ibv_ud_pingpong -e -c -s 2048", "409600 bytes in"),
        ("ibv_srq_pingpong -e -c -q 4 -r 16", "819200 bytes in"),
    ] {
        first.run(&format!("{program} -n 100 >/tmp/server 2>&1 &"));
        first.retry("netstat -ltn | grep :18515");
        let by_client = second.run(&format!("{program} -n 100 {}", ADDRESSES[0]));
        for output in [by_client, first.run("wait $! && cat /tmp/server")] {
            assert!(
                output.contains(report) && !output.contains("invalid data"),
                "{program}: {output}"
            );
        }
    }
    // RDMA reads and writes, whose data -V checks.
    first.run(&format!("{} >/tmp/server &", rping_line("-s -V -C 20 -S 60000")));
    second.retry(&rping_line(&format!("-c -V -C 20 -S 60000 -a {}", ADDRESSES[0])));
    first.run("wait $!");
}
