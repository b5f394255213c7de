"""Recognize the runs and reports that earlier releases stored in formats 1 and 2.

Their arrays and `meta` are read as they are; only their run ids were computed differently.
"""

from collections.abc import Mapping
from typing import Any

from uapjax.data.outputs import FORMAT_1_TABLE
from uapjax.store import digests

_FORMAT_1_NAMES = {"adversary": "opponent", "Adversary": "Opponent"}
_KEYS_ADDED_IN_FORMAT_2 = ("attack_code", "model_code")

# Format 2 identified built-in code by a digest of its source. These are the digests of the
# released source, whose behavior is now `behavior_version` 1.
_FORMAT_2_ATTACK_CODES = (
    "f737da7b9fef36633c91e90fcb8affa5",  # UniversalDeepFool
    "18f3a2a76103ae9f3c9b225795e07609",  # FastUniversalDeepFool
    "942efec4b66d1b69b49994bc4563b9a4",  # DeepFool
    "5241dd0e36516ead7d44114f7697f660",  # Training
    "a6e7c1d860848b2c3f160f86250903f7",  # Training with a built-in adversary
)
_FORMAT_2_MODEL_CODES = (
    "12c66a31641b2f0f693f8abe57c268ae",  # the networks for digits
    "74cb3e73697c2ad05d7db0a57bdda39e",  # the CIFAR-10 ResNets
    "64213b62b8c4bb07126425cae761161c",  # the other CIFAR-10 networks
    "4f3dc94fa8a791c45b5b3f72f4ad6053",  # GoogLeNet
    "755fd81714b3af298af996d43ee4cc82",  # ResNet
    "156d8034bb91b7e35c33d3703c0ebf7a",  # VGG and AlexNet
    "242e9d2b1d8a91fba5981d797d76c374",  # ViT
    "8de82e369ed31ddb9dc1a69085112f4d",  # MatConvNet networks
)
_VERSION_1_CODE = digests.hash_versions([1])


def get_legacy_model_codes(code_digest: str | None) -> tuple[str | None, ...]:
    """Return the values that format 2 may have stored for a model's `code_digest`."""
    return _FORMAT_2_MODEL_CODES if code_digest == _VERSION_1_CODE else (code_digest,)


def get_legacy_ids(identity: dict[str, Any]) -> set[str]:
    """Return the ids under which formats 1 and 2 may have stored the result of this run.

    There are none if the attack contains a user's code or its `behavior_version` is above 1.
    """
    if identity["attack_code"] != _VERSION_1_CODE or digests.USER_CODE in str(identity["attack"]):
        return set()
    format_2_identities = [
        identity | {"attack_code": attack_code, "model_code": model_code}
        for attack_code in _FORMAT_2_ATTACK_CODES
        for model_code in get_legacy_model_codes(identity["model_code"])
    ]
    return set(map(digests.compute_run_id, [*format_2_identities, _convert_to_format_1(identity)]))


def _convert_to_format_1(value: Any) -> Any:
    if not isinstance(value, dict):
        return _FORMAT_1_NAMES.get(value, value) if isinstance(value, str) else value
    return {
        _convert_to_format_1(key): _convert_to_format_1(item)
        for key, item in value.items()
        if key not in _KEYS_ADDED_IN_FORMAT_2
    }


def find_unlisted_outputs(files: Mapping[str, bytes]) -> set[str]:
    """Return the names of the `files` that look like tables or figures of format 1.

    That format kept no manifest of its outputs.
    """
    tables = {name for name, data in files.items() if FORMAT_1_TABLE.match(data)}
    stems = tuple(name.rpartition(".")[0] for name in tables)
    return tables | {
        name
        for name, data in files.items()
        if name.startswith(stems)
        and (b"Matplotlib" in data or name.replace(".csv", ".json") in tables)
    }
