import pytest

from rope_export import RequestError, load

pytestmark = pytest.mark.quick

HEAD = 'kind = "transformers"\nhead_dim = 8\nmax_position_embeddings = 64\n[rope_parameters]\n'
CLEAN = HEAD + 'rope_type = "linear"\nrope_theta = 10000.0\nfactor = 2.0\n'


def loaded(tmp_path, content, name="spec.toml"):
    path = tmp_path / name
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return load(path)


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.replace("\n", "\r\n"),
        "\ufeff" + CLEAN,
        HEAD + 'factor = 2\nrope_theta = 1e4\nrope_type = "linear"',
        CLEAN.replace("10000.0", "10_000").replace("= 8", "= 8.0"),
    ],
)
def test_as_people_save_it(tmp_path, saved):
    [clean] = loaded(tmp_path, CLEAN)
    [other] = loaded(tmp_path, saved)
    assert (other.rope, repr(other.spec)) == (clean.rope, repr(clean.spec))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (HEAD + "rope_thta = 5", r"rope_thta' = 5.*Did you mean 'rope_theta'"),
        (HEAD + 'rope_type = "yarn"', "factor is missing"),
        (HEAD + 'rope_type = "yarm"', "Did you mean 'yarn'"),
        (HEAD + "factor = 2", "means nothing to rope_type"),
        (HEAD + "rope_theta = nan", "rope_theta = nan"),
        (HEAD + 'rope_theta = "1e4"', "rope_theta = '1e4'"),
        (HEAD + 'rope_type = "longrope"\nshort_factor = [1]\nlong_factor = [1]', "has 1 value. Give 4"),
        (HEAD + "mrope_section = [1, 1, 1]", "adds up to 3"),
        (HEAD.replace("= 8", "= 7"), "rotates 7 channels"),
        (HEAD.replace("= 8", "= 1000000"), "head_dim = 1000000"),
        ('model_type = "lama"\n' + HEAD, "nearest known is 'llama'"),
        ('kind = "dinov3"\nembed_dim = 60\nnum_heads = 4', "multiple of 16"),
        ('kind = "dinov3"\nembed_dim = 64\nnum_heads = 4\nmin_period = 1', "min_period with max_period"),
        ("dim = 8", "kind is missing"),
        ("kind = ", "not valid TOML"),
        ("a = " + "[" * 5000, "nested"),
        ("a." * 100000 + "b = 1", "nested"),
        ("#" * 5 * 2**20, "limit of 4 MiB"),
        (CLEAN.encode("utf-16"), "not UTF-8"),
    ],
    ids=lambda value: str(value)[-24:],
)
def test_bad_input_names_the_cause(tmp_path, content, message):
    with pytest.raises(RequestError, match=message):
        loaded(tmp_path, content)


def test_a_misspelt_builtin_suggests_the_nearest():
    with pytest.raises(RequestError, match=r"Did you mean 'llama-3\.1'"):
        load("lama-3.1")


def test_layer_types():
    assert [variant.layer_type for variant in load("gemma-3")] == ["full_attention", "sliding_attention"]
    [sliding] = load("gemma-3", layer_type="sliding_attention")
    assert sliding.spec["rope_parameters"]["rope_theta"] == 10000
