"""weft-llama reads ids as people write them, and neither loses a file nor passes off a bad result."""

import json
import resource

import numpy as np
import pytest
from launcher import Launcher
from llama_launcher import command, make_model, output, train
from llama_reference import Llama
from safetensors.numpy import load_file


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("decode model text", "the model's ids are 0 to 49"),
        ("decode model nowhere", "nowhere: cannot read"),
        ("decode model few --steps 3", "--steps does not apply"),
        ("train model few --top-k 3", "--top-k does not apply"),
        ("decode model few --top-p 1.5", "--top-p is a probability"),
        ("decode model few --stop-at-end", "'eos_token_id'"),
        ("decode model few --weights int3", "fp8-block"),
        ("train model batch", "it holds several lists"),
        ("train model few --data-parallel 2", "must divide the 1 ranks"),
        ("train model few --resume model/model.safetensors", "names no 'step'"),
        ("train model few --save nowhere/state", "there is no folder nowhere"),
        ("train model few --save model", "--save: cannot write model"),
        ("decode model model", "model: cannot read it: Is a directory"),
    ],
)
def test_refuses_bad_input(llama: Launcher, line: str, words: str) -> None:
    make_model(llama, vocab_size=50)
    (llama.folder / "few").write_text("1 2 3\n")
    (llama.folder / "batch").write_text("[[1, 2], [3]]")
    assert words in llama.refusal(command(llama, line))


@pytest.mark.parametrize(
    "text",
    [
        "[5, 17, 100]\n",
        "5,17,100",
        "5.0 1.700000000000000000e+01 100",
        "\ufeff5\r\n17\r\n100\r\n",
        "[[ 5,\u00a017,\n 100]]",
        "(5; 17;\t100;)",
    ],
)
def test_ids_as_people_write_them(llama: Launcher, text: str) -> None:
    model = make_model(llama)
    (llama.folder / "ids").write_bytes(text.encode())
    output(llama, "decode model ids --dtype f32 --tokens 1 --logits logits", 1)
    logits = load_file(llama.folder / "logits")["logits"]
    np.testing.assert_allclose(logits, model.logits([5, 17, 100]), rtol=0, atol=1e-4)


def test_all_ranks_get_the_ids_of_a_pipe(llama: Launcher) -> None:
    make_model(llama)
    piped = ["sh", "-c", 'cat prompt | "$@"', "sh", *command(llama, "decode model /dev/stdin --dtype f32", 2)]
    assert llama.start(piped).stdout == output(llama, "decode model prompt --dtype f32", 2)


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"[[5, 17], 3, [6]]", "several lists, but not as in"),
        (b"[[5, 17], []]", "list 2: it holds no ids"),
        (b"5 1,017", "'1,017' may be one id or two"),
        (b"[5, 17, ..., 9]", "word 3 is '...'"),
        (b"[5, 17", "word 1 is '[5'"),
        (b"5 1.000", "word 2 is '1.000'"),
        (b"5 1.5", "word 2 is '1.5'"),
        (b"[]", "no ids"),
        ("5 17".encode("utf-16"), "UTF-16"),
    ],
)
def test_refuses_unclear_ids(llama: Launcher, data: bytes, words: str) -> None:
    make_model(llama)
    (llama.folder / "ids").write_bytes(data)
    assert words in llama.refusal(command(llama, "decode model ids"))


@pytest.mark.parametrize(
    ("line", "ranks"),
    [
        ("decode model prompt --logits model/model.safetensors", 2),
        ("decode model prompt --logits ./prompt", 1),
        ("train model text --save model/../model/config.json", 1),
        ("train model text --save link", 1),
        ("train model text --save model/tokenizer.json", 1),
        ("train model text --resume model/model.safetensors --save model/model.safetensors", 1),
    ],
)
def test_an_output_never_replaces_an_input(llama: Launcher, line: str, ranks: int) -> None:
    make_model(llama)
    (llama.folder / "model/tokenizer.json").write_text("{}")
    (llama.folder / "link").symlink_to("model/model.safetensors")
    assert f"{line.split()[-2]} would replace the input" in llama.refusal(command(llama, line, ranks))


@pytest.mark.parametrize("name", ["part.safetensors", "own.safetensors.index.json", "model.safetensors"])
def test_an_output_never_changes_a_model_with_an_index(llama: Launcher, name: str) -> None:
    model, folder = make_model(llama), llama.folder / "model"
    (folder / "model.safetensors").rename(folder / "part.safetensors")
    index = {"weight_map": dict.fromkeys(model.weights, "part.safetensors")}
    (folder / "own.safetensors.index.json").write_text(json.dumps(index))
    assert f"the input model/{name}" in llama.refusal(command(llama, f"train model text --save model/{name}"))


def test_a_run_may_replace_the_state_that_it_resumed(llama: Launcher) -> None:
    make_model(llama)
    train(llama, "--steps 1 --save model/state.safetensors", 1)
    train(llama, "--steps 2 --resume model/state.safetensors --save model/state.safetensors", 1)
    assert list(train(llama, "--steps 3 --resume model/state.safetensors", 1)[:, 0]) == [3]


def test_refuses_an_empty_file_name(llama: Launcher) -> None:
    make_model(llama)
    assert "--save" in llama.refusal([*command(llama, "train model text"), "--save", ""])


@pytest.mark.parametrize(
    ("line", "value", "ranks"),
    [
        pytest.param("decode model prompt --logits out", np.nan, 2, marks=pytest.mark.quick),
        ("decode model prompt --dtype f32", -np.inf, 1),
        ("train model text --steps 0 --save out --data-parallel 2", np.nan, 4),
    ],
)
def test_refuses_a_weight_that_is_not_finite(llama: Launcher, line: str, value: float, ranks: int) -> None:
    model = Llama.random()
    model.weights["model.layers.1.mlp.up_proj.weight"][-1, 3] = value  # On the last rank alone.
    model.save(llama.folder / "model")
    assert "'model.layers.1.mlp.up_proj.weight' is not finite" in llama.refusal(command(llama, line, ranks))


@pytest.mark.parametrize(
    ("line", "head", "words"),
    [
        pytest.param(
            "decode model prompt --logits out", 3e38, "logits are not finite", marks=pytest.mark.quick
        ),
        ("train model text --steps 1 --learning-rate 1e39 --save out", 0, "after step 1"),
        ("train model text --steps 2 --learning-rate 1e39 --save out", 0, "step 2 is not finite"),
    ],
)
def test_an_overflow_fails_the_run(llama: Launcher, line: str, head: float, words: str) -> None:
    model = Llama.random()
    model.weights["lm_head.weight"][-1] = head
    model.save(llama.folder / "model")
    (llama.folder / "out").write_text("earlier results")
    job = llama.start(command(llama, line, 2))
    assert job.returncode == 1
    assert words in job.stderr
    assert "MPI_ABORT" not in job.stderr
    assert all(line.startswith("step") for line in job.stdout.splitlines())
    assert (llama.folder / "out").read_text() == "earlier results"


@pytest.mark.parametrize("line", ["decode model prompt --logits out", "train model text --save out"])
def test_lost_output_fails_the_run(llama: Launcher, line: str) -> None:
    make_model(llama)
    (llama.folder / "out").write_text("earlier results")
    message = llama.refusal(["sh", "-c", '"$@" > /dev/full', "sh", *command(llama, line)])
    assert "standard output: No space left" in message


def test_a_save_that_fails_halfway_keeps_the_old_file(llama: Launcher) -> None:
    limit = 32 << 20  # MPI's own files must fit, and the state must not.
    make_model(llama, vocab_size=40_000)
    (llama.folder / "state").write_text("earlier results")
    message = llama.refusal(
        command(llama, "train model text --steps 0 --save state"),
        lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit)),
    )
    assert "cannot write: File too large" in message
