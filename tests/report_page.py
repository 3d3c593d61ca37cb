"""Opens reports in Chromium, and checks what the page then holds.

usage: report_page.py ASHLOOM TEXT [FOLDER]

With a FOLDER, the runs and the pages stay there, with a picture of each page.
"""

import json
import math
import subprocess
import sys
import tempfile
from html.parser import HTMLParser
from pathlib import Path

ASHLOOM = str(Path(sys.argv[1]).resolve())
TEXT = str(Path(sys.argv[2]).resolve())
# If either were taken for markup, the page would get another title or another element.
NAME = "<script>document.title='taken'<!--<img src=x onerror=document.title='taken'>"
PROMPT = "</script><script>document.title='taken'</script><img src=x>&amp;"


class Page(HTMLParser):
    """The elements and the visible text of a page after its scripts have run."""

    def __init__(self, html: str) -> None:
        super().__init__()
        self.tags: list[str] = []
        self.texts: list[str] = []
        self.feed(html)

    def handle_starttag(self, tag: str, attrs: object) -> None:
        self.tags.append(tag)

    def handle_data(self, data: str) -> None:
        if self.cdata_elem not in ("script", "style"):
            self.texts.append(data)


def ashloom(folder: Path, *arguments: str, status: int = 0) -> str:
    done = subprocess.run([ASHLOOM, *arguments], cwd=folder, capture_output=True, text=True)
    assert done.returncode == status, done.stderr
    return done.stderr


def train(folder: Path, run: str, *flags: str) -> None:
    common = "--model llama-tiny --steps 60 --batch 4 --seq-len 32 --eval-every 10 --set data.validation=0.1"
    ashloom(folder, "train", "--data", TEXT, "--out", run, *common.split(), *flags)


def opened(folder: Path, name: str, *runs: str) -> Page:
    ashloom(folder, "report", *runs, "--to", f"{name}.html")
    browser = ["chromium", "--headless", "--no-sandbox", "--disable-gpu", "--enable-logging=stderr"]
    browser += [f"--user-data-dir={folder / 'profile'}", "--window-size=1300,1500", (folder / f"{name}.html").as_uri()]
    done = subprocess.run([*browser, "--dump-dom"], check=True, capture_output=True, text=True, timeout=120)
    assert ":CONSOLE" not in done.stderr, done.stderr
    if len(sys.argv) > 3:
        subprocess.run([*browser, f"--screenshot={folder / name}.png"], check=True, capture_output=True, timeout=120)
    return Page(done.stdout)


def check_five_runs(folder: Path) -> None:
    sample = ["--sample", PROMPT, "--set", "eval.sample_tokens=8"]
    train(folder, NAME, "--lr", "3e-3", *sample)
    train(folder, "slow", "--lr", "3e-4")
    train(folder, "muon", "--set", "optim.name=muon")
    train(folder, "changed", "--stop-after", "30")
    train(folder, "changed", "--lr", "2e-3", "--allow-change")
    train(folder, "live", "--set", "run.batch=8", "--stop-after", "40")
    with (folder / "live/metrics.jsonl").open("a") as metrics:
        metrics.write('{"step":41,"lo')

    page = opened(folder, "five", NAME, "slow", "muon", "changed", "live")
    assert page.tags.count("script") == 3 and "img" not in page.tags and page.tags.count("canvas") == 5, page.tags
    assert page.texts.count("Ashloom report") == 2, "the title has changed"
    for text in [NAME, PROMPT, "optim.lr", "muon", "40 of 60", "step 30", "optim.lr was 0.001 and is 0.002"]:
        assert text in page.texts, (text, page.texts)

    page = opened(folder, "one", "changed")
    assert page.tags.count("canvas") == 5 and "Settings that differ" not in page.texts

    assert "did not write it" in ashloom(folder, "report", "slow", "--to", "slow/config.toml", status=2)
    assert "name a run's folder" in ashloom(folder, "report", "profile", status=2)


def check_a_million_steps(folder: Path) -> None:
    (folder / "long").mkdir()
    with (folder / "long/metrics.jsonl").open("w") as metrics:
        for step in range(1, 1_000_001):
            loss = 17.25 if step == 654_321 else 2 + 8 / step**0.25 + math.sin(step) / 9
            metrics.write(
                f'{{"step":{step},"loss":{loss},"grad_norm":{loss / 7},"lr":{1e-3 / step**0.1},"tokens":{step << 22},'
                f'"tokens_per_second":{3e6 - loss},"model_flops_per_second":{1e17 / loss}}}\n'
            )
    page = opened(folder, "long", "long")
    assert page.tags.count("canvas") == 4 and "1,000,000" in page.texts

    html = (folder / "long.html").read_text()
    data = json.loads(html.split('id="data">')[1].split("</script>")[0])
    points = data["runs"][0]["series"]["loss"]["points"]
    assert len(html) < 1_000_000 and (654_321, 17.25) in zip(points["steps"], points["values"], strict=True)


with tempfile.TemporaryDirectory() as scratch:
    place = Path(sys.argv[3] if len(sys.argv) > 3 else scratch).resolve()
    check_five_runs(place)
    check_a_million_steps(place)
print("reports open in Chromium, and names and samples stay text")
