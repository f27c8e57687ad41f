import functools

import pytest
import vision
from PIL import Image
from transformers import pipeline

import kvpass
from kvpass.text import image_files

import tiny

SHORT = "--max-new-tokens=12", "--json", "--strict"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return vision.saved_for_chat(tmp_path_factory.mktemp("model"))


@pytest.fixture
def files(tmp_path):
    """As people save them."""
    (turned := Image.Exif())[0x0112] = 6
    kinds = {
        "turned.jpg": ("RGB", {"exif": turned}),
        "with a palette.png": ("P", {"transparency": 3}),
        "clear.png": ("RGBA", {}),
        "grey.jpg": ("L", {}),
        "print.tiff": ("CMYK", {}),
        "misnamed.png": ("RGB", {"format": "webp"}),
    }
    for seed, (name, (mode, settings)) in enumerate(kinds.items()):
        vision.picture(seed, mode).save(tmp_path / name, **settings)
    return [tmp_path / name for name in kinds]


def test_generate_gives_transformers_reply_for_images_as_people_save_them(run, folder, files):
    [result] = run("generate", folder, "Which?", *(f"--image={file}" for file in files), *SHORT).results
    assert result["accelerated"] and result["text"] == vision.reply(folder, ("user", *files, "Which?"))


def test_a_chat_keeps_its_images_until_it_is_reset(run, folder, files):
    typed = f"One\n/image '{files[1]}'\nTwo\n/reset\nThree\n".encode()
    first, second, third = run("chat", folder, "--image", files[0], *SHORT, stdin=typed).results
    turns = ("user", files[0], "One"), ("assistant", first["text"]), ("user", files[1], "Two")
    assert [first["text"], second["text"]] == [vision.reply(folder, *turns[:end]) for end in (1, 3)]
    assert third["text"] == vision.reply(folder, ("user", "Three"))


def test_a_text_that_spells_the_placeholder_stays_text(run, folder, files):
    counts = (
        run("generate", folder, text, "--image", files[0], *SHORT).results[0]["prompt_tokens"]
        for text in ("<image>", "1234567")
    )
    assert len(set(counts)) == 1


def test_help_lists_a_chats_commands(run, folder):
    done = run("chat", folder, stdin=b"/help\n")
    assert done[:2] == (0, "") and all(command in done.err for command in ("/image", "/reset", "/exit"))


def test_what_is_no_image_or_past_a_limit_is_refused_before_it_is_decoded(
    run, folder, files, tmp_path, monkeypatch
):
    def assert_refused(cause, *images, model=folder):
        done = run("generate", model, "Hi", *(f"--image={image}" for image in images))
        assert done.status == 1 and cause in done.err and done.err.count("\n") == 1

    (cut := tmp_path / "cut.png").write_bytes(files[2].read_bytes()[:-400])
    assert_refused("cut.png is damaged", cut)
    assert_refused("is not an image", folder / "config.json")
    assert_refused("cannot be read", tmp_path)
    assert_refused("takes no images", files[0], model=tiny.saved_for_chat(tmp_path / "text"))
    Image.new("L", (201, 1)).save(tmp_path / "thin.png")
    assert_refused("200 times as long", tmp_path / "thin.png")
    with monkeypatch.context() as patch:
        patch.setattr("transformers.AutoProcessor.from_pretrained", lambda *_, **__: __import__("absent"))
        assert "No module named 'absent'. Install" in run("generate", folder, "Hi", "--image", files[0]).err
        patch.undo()
        patch.setattr(image_files, "MAX_PIXELS", 2 * 20 * 28 - 1)
        assert "past its limit" in run("chat", folder, stdin=f"/image {files[0]}\n".encode() * 2).err
    monkeypatch.setattr("transformers.image_utils.load_image", None)
    assert_refused("the limit is 16", *files * 3)
    monkeypatch.setattr(image_files, "MAX_PIXELS", 2 * 20 * 28 - 1)
    assert_refused("of 28 by 20, takes the prompt past its limit", *files[:2])
    monkeypatch.setattr(image_files, "MAX_BYTES", 100)
    assert_refused("larger than the limit", files[0])


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_pipeline_is_optimized_and_returned(folder, files):
    chat = [
        {
            "role": "user",
            "content": [{"type": "image", "path": str(files[0])}, {"type": "text", "text": "Hi"}],
        }
    ]
    ask = functools.partial(
        pipe := pipeline("image-text-to-text", str(folder)),
        text=chat,
        max_new_tokens=9,
        return_full_text=False,
    )
    expected = ask()
    assert kvpass.optimize(pipe, strict=True) is pipe and ask() == expected
    assert kvpass.report(pipe).last.accelerated


@pytest.mark.parametrize("command", ["doctor", "verify"])
def test_the_checks_take_such_a_model(run, folder, command):
    assert run(command, folder).status == 0
