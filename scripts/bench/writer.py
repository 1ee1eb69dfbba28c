"""writer.py SAMPLE REPEATS RATE RESULT: prints a log at up to RATE MB/s, and puts the rate reached in RESULT."""

import sys
import time
from pathlib import Path

PIECE = 2**16
SILENCE = 1  # seconds; vLLM too is silent at first, while vguard finishes its imports


def main(sample: str, repeats: str, rate: str, result: str) -> None:
    data, written, bytes_a_second = memoryview(Path(sample).read_bytes()), 0, float(rate) * 1e6
    time.sleep(SILENCE)
    began = time.perf_counter()
    for _ in range(int(repeats)):
        for start in range(0, len(data), PIECE):
            written += sys.stdout.buffer.write(data[start : start + PIECE])
            if (ahead := began + written / bytes_a_second - time.perf_counter()) > 0:
                time.sleep(ahead)
    sys.stdout.buffer.flush()
    Path(result).write_text(str(written / 1e6 / (time.perf_counter() - began)))


if __name__ == "__main__":
    main(*sys.argv[1:])
