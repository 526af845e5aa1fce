"""Has Scapy compute the ICRC of each IPv4 RoCE frame in a capture, and prints how many agree."""

import sys

from scapy.contrib.roce import BTH  # type: ignore[import]
from scapy.layers.inet import IP  # type: ignore[import]
from scapy.layers.l2 import Ether  # type: ignore[import]
from scapy.utils import RawPcapReader  # type: ignore[import]


def main(capture: str) -> None:
    count = 0
    for data, _ in RawPcapReader(capture):
        frame = Ether(data)
        if IP in frame and BTH in frame:
            # Without the padding of a short frame.
            sent: bytes = bytes(frame[IP])[: frame[IP].len]
            packet = IP(sent)
            packet[BTH].icrc = None
            if bytes(packet) != sent:
                sys.exit(f"Scapy computes another ICRC for {sent.hex()}")
            count += 1
    print(count)


main(sys.argv[1])
