"""How far `warmlane bench` reads from a scripted server's known delays."""

import json
import tempfile
import time
from pathlib import Path

from harness import ScriptedWorker, read_json, warmlane

TTFT_MS, TPOT_MS, PROMPT_TOKENS, OUTPUT_TOKENS = 200, 20, 16, 11


class Scripted(ScriptedWorker):
    disable_nagle_algorithm = True

    def do_GET(self) -> None:
        self.send_error(404)

    def do_POST(self) -> None:
        start = time.monotonic()
        self.rfile.read(int(self.headers["content-length"]))
        self.send_response(200)
        self.end_headers()
        for token in range(OUTPUT_TOKENS):
            time.sleep(max(0, start + (TTFT_MS + token * TPOT_MS) / 1000 - time.monotonic()))
            self.event(json.dumps({"choices": [{"text": "a"}]}))
        # Late, which must not stretch TPOT.
        time.sleep(0.1)
        usage = {"prompt_tokens": PROMPT_TOKENS, "completion_tokens": OUTPUT_TOKENS}
        self.event(json.dumps({"choices": [], "usage": usage}))
        self.event("[DONE]")

    def event(self, data: str) -> None:
        self.wfile.write(f"data: {data}\n\n".encode())


def main() -> None:
    with Scripted.serving() as url, tempfile.TemporaryDirectory() as out:
        shape = f"--input-tokens {PROMPT_TOKENS} --output-tokens {OUTPUT_TOKENS} --rate 10"
        warmlane("bench", "--url", url, "--out", out, *shape.split())
        summary = read_json(Path(out, "bench.json"))["summary"]
    for name, scripted in [("ttft_ms", TTFT_MS), ("tpot_ms", TPOT_MS)]:
        mean, least, most = (summary[name][key] for key in ["mean", "min", "max"])
        print(f"{name}: scripted {scripted}, read {mean:.2f} ({least:.2f} to {most:.2f})")


if __name__ == "__main__":
    main()
