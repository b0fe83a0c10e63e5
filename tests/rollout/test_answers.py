"""Answers as models really write them."""

import random
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hgemm.card import CARDS, H100
from hgemm.gemm import Gemm
from hgemm.schedules import draw_schedule, legal_schedules
from reward.records import Candidate
from reward.tasks import HgemmTask
from rollout.answers import read_candidate, read_schedule, read_source
from rollout.edits import Edit, apply_edits, edits_between, parse_edits

quick = settings(max_examples=200, derandomize=True, deadline=None, database=None)

TASK = HgemmTask(Gemm(512, 1024, 2048))
LAUNCH = "// launch: gemm grid=(cdiv(N, 16), cdiv(M, 16), 1) block=(16, 16, 1)\n"
BODY = """#include <cuda_fp16.h>
extern "C" __global__ void gemm(const __half* a, const __half* b, __half* c, int m, int n, int k) {
  float sum = 0;  // A stray { and ``` in a comment.
  for (int i = 0; i < k; ++i) {
    sum += 1;
  }
  c[0] = sum;
}
"""
KERNEL = LAUNCH + BODY
DRAFT = KERNEL.replace("sum += 1", "sum += 2")
INDENTED = "".join(f"   {line}\n" for line in f"```cpp\n{KERNEL}```".split("\n"))

ANSWERS = {
    "bare": KERNEL,
    "prose without a fence": f"Here is the kernel:\n\n{KERNEL}\nIt should be fast.",
    "no language": f"```\n{KERNEL}```",
    "tildes": f"~~~c++\n{KERNEL}~~~\n",
    "fence after a sentence": f"The kernel: ```cuda\n{KERNEL}```",
    "fence after the brace": f"```cuda\n{KERNEL.rstrip()}```",
    "in a list": f"1. The file:\n{INDENTED}",
    "draft first": f"```cuda\n{DRAFT}```\nBetter:\n```cuda\n{KERNEL}```",
    "usage after": f"```cuda\n{KERNEL}```\nBuild:\n```sh\nnvcc a.cu\n```\n```\n__global__ void other() {{}}\n```",
    "launch apart": f"```\n{LAUNCH}```\nand\n```cuda\n{BODY}```",
    "thinking": f"<think>\n```cuda\n{DRAFT}\n</think>\n```cuda\n{KERNEL}```",
    "thinking opened by the template": f"Perhaps\n```\n{DRAFT}```\n</think>\n{KERNEL}",
    "cut off before the fence": f"```cuda\n{KERNEL}",
    "cut off in a second try": f"```cuda\n{KERNEL}```\nOr:\n```cuda\n{DRAFT[:-30]}",
}


@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
@pytest.mark.parametrize("name", ANSWERS)
def test_the_file_is_found(name, line_end):
    answer = ANSWERS[name].replace("\n", line_end)
    assert read_source(answer) == read_source("\ufeff" + answer) == KERNEL


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        ("", "no CUDA kernel"),
        ("```python\nprint(1)\n```", "no CUDA kernel"),
        (f"<think>\n```cuda\n{KERNEL}```", "still thinking"),
        (f"```cuda\n{KERNEL[:-20]}", "cut off"),
    ],
)
def test_an_answer_without_a_file_says_why(answer, message):
    with pytest.raises(ValueError, match=message):
        read_source(answer)


@pytest.mark.parametrize("opening", ["", "```cuda\n"])
def test_no_cut_off_file_passes_for_whole(opening):
    for length in range(len(KERNEL.rstrip())):
        with pytest.raises(ValueError):
            read_source(opening + KERNEL[:length])


prose = st.text(st.characters(exclude_characters="`~<"), max_size=80)
schedules = st.integers(0, 10**6).map(lambda seed: draw_schedule(TASK.gemm, H100, random.Random(seed)))


@quick
@given(prose, prose, st.sampled_from(["```", "````", "~~~"]), st.sampled_from(["", "cuda", "C++", " cpp"]), schedules)
def test_any_prose_may_surround_a_file(before, after, fence, language, schedule):
    source = schedule.render(TASK.gemm)
    answer = f"{before}\n{fence}{language}\n{source}{fence}\n{after}"
    assert read_candidate(answer, "source", TASK, H100) == Candidate(source, str(schedule))


@quick
@given(prose, prose, st.sampled_from(["{}", "`{}`", "**{}**.", "```\n{}\n```"]), schedules, schedules)
def test_the_last_schedule_counts(before, after, dress, first, last):
    assert read_schedule(f"{first}\n{before}\n{dress.format(last)}\n{after}") == last


def test_schedules_written_loosely_or_wrongly():
    schedule = next(schedule for schedule in legal_schedules(TASK.gemm, H100) if schedule.family == "hopper")
    assert read_schedule(str(schedule).replace(" ", ", ").replace("=", " = ").replace("hopper,", "Hopper:")) == schedule
    assert read_schedule(f"{schedule}\nor maybe hopper m=64") == schedule
    assert read_candidate(f"Use {schedule}", None, TASK, H100).schedule == str(schedule)
    with pytest.raises(ValueError, match="also needs"):
        read_schedule("hopper m=64")
    with pytest.raises(ValueError, match="not legal here"):
        read_candidate(str(schedule), "schedule", TASK, CARDS["a100"])


def test_a_changed_file_does_not_keep_the_name_of_its_schedule():
    source = draw_schedule(TASK.gemm, H100, random.Random(0)).render(TASK.gemm)
    assert read_candidate(source, None, TASK, H100).schedule
    assert read_candidate(source + "// changed\n", None, TASK, H100).schedule is None


pieces = ["```", "\n", "\r", "{", "}", "__global__", "// launch:", "<think>", "</think>", "hopper", " m=64", "\0"]
pieces += ["\n<<<<<<< SEARCH\n", "\n=======\n", "\n>>>>>>> REPLACE\n", "sum", "// schedule: ", "9" * 5000]


@quick
@given(st.lists(st.sampled_from(pieces) | st.text(max_size=5), max_size=25).map("".join))
def test_any_text_gives_a_candidate_or_a_value_error(text):
    for form in ("schedule", "source", "edit", None):
        with suppress(ValueError):
            assert isinstance(read_candidate(text, form, TASK, H100, KERNEL).source, str)


files = st.lists(st.sampled_from(["a;", "  a;", "b;", "}", "", "c = 1;"]), max_size=12).map("\n".join)


@quick
@given(files.filter(str.strip), files)
def test_written_edits_read_back_and_make_the_target(old, new):
    edits = edits_between(old, new)
    assert apply_edits(old, edits) == new
    if edits:
        assert parse_edits("Prose.\n```diff\n" + "\n```\nMore.\n```\n".join(map(str, edits)) + "\n```") == edits


@pytest.mark.parametrize("search", ["    sum += 1;", "sum+=1;", "+= 1"])
def test_an_edit_matches_exactly_or_but_for_spacing_or_within_a_line(search):
    replacement = "+= 2" if search == "+= 1" else "    sum += 2;"
    answer = f"\ufeff<think>no</think>Do this:\n{Edit((search,), (replacement,))}\nDone.".replace("\n", "\r\n")
    assert read_candidate(answer, "edit", TASK, H100, KERNEL).source == DRAFT


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        ("Looks fine.", "no edit"),
        (str(Edit(("absent",), ())), "matches nothing"),
        (str(Edit(("sum",), ())), "matches 3 places"),
        (str(Edit((" ",), ("x",))), "searches for nothing"),
        (f"{Edit(('+= 1',), ('+= 2',))}\n<<<<<<< SEARCH\nc[0]\n=======\nc[", "edit 2 is cut off"),
        ("<<<<<<< SEARCH\nc[0]\n>>>>>>> REPLACE", "no ======="),
    ],
)
def test_a_bad_edit_says_why(answer, message):
    with pytest.raises(ValueError, match=message):
        read_candidate(answer, "edit", TASK, H100, KERNEL)
