import msgspec
import pytest

from tokenway.gateway.access import Keyring, KeySettings, new_key
from tokenway.gateway.errors import ApiError, ConfigError
from tokenway.gateway.http_errors import as_http


def test_a_key_is_known_by_its_hash_in_either_case_or_by_itself():
    (first, first_hash), (second, second_hash) = new_key(), new_key()
    keyring = Keyring(
        [
            KeySettings(name="lower", sha256=first_hash),
            KeySettings(name="upper", sha256=second_hash.upper()),
            KeySettings(name="from a file", key="secret\r\n"),
        ]
    )
    assert [keyring.identify(key).key.name for key in (first, second, "secret")] == ["lower", "upper", "from a file"]


@pytest.mark.parametrize("presented", [None, "", "sesam", "sesame2", "sésame", "\udcff"])
def test_any_other_key_is_refused_without_being_repeated(presented):
    with pytest.raises(ApiError) as raised:
        Keyring([KeySettings(name="a", key="sesame")]).identify(presented)
    assert (as_http(raised.value).status, raised.value.code) == (401, "invalid_api_key")
    assert "sam" not in str(raised.value)


def test_the_hash_is_not_a_key():
    _, sha256 = new_key()
    with pytest.raises(ApiError):
        Keyring([KeySettings(name="a", sha256=sha256)]).identify(sha256)


@pytest.mark.parametrize("presented", [None, "anything"])
def test_without_keys_everyone_is_anonymous(presented):
    assert Keyring([]).identify(presented).key.name == "anonymous"


def test_one_key_cannot_have_two_names():
    key, sha256 = new_key()
    with pytest.raises(ConfigError, match="'a' and 'b'"):
        Keyring([KeySettings(name="a", key=key), KeySettings(name="b", sha256=sha256)])


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({}, "sha256"),
        ({"key": "k", "sha256": "0" * 64}, "either"),
        ({"key": " \n"}, "empty"),
        ({"sha256": "abc"}, "sha256"),
        ({"key": "k", "requests_per_minute": 0}, "requests_per_minute"),
    ],
)
def test_bad_settings_are_refused_by_name(fields, named):
    with pytest.raises(msgspec.ValidationError, match=named):
        msgspec.convert({"name": "a", **fields}, KeySettings)


def test_printing_the_settings_does_not_show_the_key():
    assert "sesame" not in repr(KeySettings(name="a", key="sesame"))


def test_a_cache_salt_is_a_keys_own_or_its_groups_and_all_gateways_agree_on_it():
    def salts(*keys):
        keyring = Keyring(keys)
        return [keyring.find(key.digest).cache_salt for key in keys]

    key, sha256 = new_key()
    alone, other = KeySettings(name="a", key=key), KeySettings(name="b", key="b")
    grouped = [KeySettings(name=name, key=name, cache_group="team") for name in "cd"]
    a, b, c, d = salts(alone, other, *grouped)
    assert len({a, b, c, "", sha256}) == 5 and c == d
    assert salts(*reversed(grouped), KeySettings(name="renamed", sha256=sha256)) == [c, c, a]
