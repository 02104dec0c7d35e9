"""The Python interface: fit, update, save and load. It inherits the request methods."""

import contextlib
import dataclasses
import io
import json
import logging
import os
import threading
import weakref
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO, Self, Unpack

from dclmdb_ext.config.fitting import FitSettings
from dclmdb_ext.config.runtime import RuntimeSettings
from dclmdb_ext.data.deleted_users import DeletedUsers, drop_deleted_users_from_split
from dclmdb_ext.data.ids import Ids
from dclmdb_ext.inference.engine import InferenceEngine
from dclmdb_ext.inference.interface import RequestInterface
from dclmdb_ext.inference.model import Model
from dclmdb_ext.inference.options import RuleOptions
from dclmdb_ext.persistence.model_file import (
    compute_version,
    get_deleted_users,
    parse_model,
    resolve_model_path,
    save_model,
)
from dclmdb_ext.pipeline import rules as standing_rules
from dclmdb_ext.pipeline.model_store import commit_model, exclude_users, open_model
from dclmdb_ext.reporting.model_summary import describe_model, render_model_html
from dclmdb_ext.reporting.overwrite_checks import check_replaceable, is_model_file
from dclmdb_ext.runtime.array_files import Checksum, read_checksum
from dclmdb_ext.runtime.errors import InputError, warn
from dclmdb_ext.runtime.files import UNRESTRICTED, FilePermissions
from dclmdb_ext.runtime.logs import log_to_stderr

if TYPE_CHECKING:
    from dclmdb_ext.pipeline.updates import UpdateResult

logger = logging.getLogger(__name__)

Location = str | os.PathLike[str] | BinaryIO
_DEFAULT_METHOD = FitSettings().method
_UPDATE_LOCK = threading.Lock()  # serialises concurrent updates, so that none is lost
_VERSIONS = weakref.WeakKeyDictionary[Model, str]()
_SOURCE_FILES = weakref.WeakKeyDictionary[Model, tuple[Path, Checksum | None]]()


class Recommender(RequestInterface):
    """A recommender that can be fitted, updated, saved and queried. Threads may share one.

    Args:
        method: A method's name, its class, or "module:Class".
        backbone: "mf", "lightgcn" or "history", for the methods that have one.
        **settings: Any setting of the `train` command, such as `epochs=20`.

    Attributes:
        metrics: The validation metrics of the fit, as in metrics.json.
        notes: How the latest data was read, and which rows were used or skipped.

    Raises:
        InputError: For an unknown or invalid setting.
    """

    def __init__(
        self, method: Any = _DEFAULT_METHOD, backbone: str | None = None, **settings: Any
    ) -> None:
        from dclmdb_ext.pipeline.config import FitConfig

        self._initialize_state(settings | {"method": method, "backbone": backbone})
        FitConfig(self._settings)

    def _initialize_state(self, settings: dict[str, Any]) -> None:
        self._settings = settings | (
            {"device": str(settings["device"])} if "device" in settings else {}
        )
        self._engine, self.runtime = None, RuntimeSettings.from_mapping(self._settings)
        self.metrics: dict[str, Any] = {}
        self.notes: tuple[str, ...] = ()
        self._permissions, self._is_loaded = UNRESTRICTED, False
        # Includes the deleted users of every run directory that was loaded or saved.
        self._deleted_users = DeletedUsers()
        # The checksum of each file that was loaded or saved, by path.
        self._checksums: dict[Path, Checksum | None] = {}

    def _show_progress(self) -> contextlib.AbstractContextManager[None]:
        return log_to_stderr() if self.runtime.progress else contextlib.nullcontext()

    def fit(
        self,
        data: Any,
        validation: Any = None,
        *,
        intervened: Any = None,
        items: Any = None,
        items_encoding: str | None = None,
        users: Any = None,
        users_encoding: str | None = None,
        items_complete: bool = False,
        rules: standing_rules.RuleSource | None = None,
    ) -> Self:
        """Select hyperparameters on validation data, then train on all data unless `refit=False`.

        Args:
            data: A log: a path, a table or a SciPy sparse matrix of users x items.
            validation: Validation data of the same form. The default is a part of `data`.
            intervened: Training data from random exposure.
            items: A catalogue, as a path or a table with a row for each item.
            items_encoding: The encoding of that file.
            users: User attributes, as a path or a table with a row for each user.
            users_encoding: The encoding of that file.
            items_complete: Retire the items that are missing from this catalogue.
            rules: A TOML file or a mapping, which replaces the standing rules as `set_rules` does.

        Raises:
            InputError: If the data cannot be read or trained on.
        """
        from dclmdb_ext.data.loading import add_catalogue, add_user_attributes, load_split
        from dclmdb_ext.data.splitting import Part
        from dclmdb_ext.ops.session import use_runtime
        from dclmdb_ext.pipeline.config import FitConfig
        from dclmdb_ext.pipeline.fitting import fit_model
        from dclmdb_ext.pipeline.summary import find_validation_losses, summarize_metrics
        from dclmdb_ext.training.job import Job

        config = FitConfig(self._get_fit_settings())
        other_parts = {"validation": validation, "intervened": intervened}
        previous = self._engine.model if self._engine else None
        new_rules = previous.rules if previous else None
        new_rules = new_rules if rules is None else standing_rules.load_rules(rules)
        split = load_split(data, config.data, config.seed, other_parts, with_test=False)
        split = drop_deleted_users_from_split(split, self._deleted_users)
        if (
            validation is not None
            and not split.build_dataset(Part.INTERVENED, validated=True).validation
        ):
            raise InputError("`validation` holds no positives after removing those in `data`")
        split = add_catalogue(split, items, items_encoding)
        split = add_user_attributes(split, users, users_encoding, self._deleted_users)
        standing_rules.check_fit_rules(split, new_rules, items_complete)
        with self._show_progress():
            logger.info("%s", "\n".join([*split.notes, split.describe()]))
            with use_runtime(self.runtime) as device:
                model, self.metrics = fit_model(
                    split, config, Job(self.runtime, device), with_test=False
                )
            logger.info("%s", "\n".join(summary := summarize_metrics(self.metrics)))
            if previous:
                model = dataclasses.replace(model, retired_item_ids=previous.retired_item_ids)
            model, notes = standing_rules.apply_fit_rules(model, split, new_rules, items_complete)
            for note in (notes := notes + standing_rules.describe_fees(model)):
                logger.info("%s", note)
        self.notes, self._permissions = (*split.notes, *notes), split.permissions
        self._engine = InferenceEngine(
            exclude_users(model, self._deleted_users, self.runtime), self.runtime
        )
        if not self._is_loaded:  # the new model does not derive from any saved file
            self._checksums = {}
        if not self.runtime.progress and any(
            gain["high"] < 0 for gain in find_validation_losses(self.metrics).values()
        ):
            warn(" ".join(summary))
        return self

    def update(
        self,
        rows: Any = None,
        *,
        items: Any = None,
        items_encoding: str | None = None,
        users: Any = None,
        users_encoding: str | None = None,
        items_complete: bool = False,
        rules: standing_rules.RuleSource | None = None,
        **reading: Any,
    ) -> Self:
        """Add new rows, a newer catalogue or both, without refitting. A failure changes nothing.

        Args:
            rows: An interaction log, which is parsed with the fit's reading settings.
            items: A catalogue, whose values overwrite the stored item attributes.
            items_encoding: The encoding of that file.
            users: User attributes, whose values overwrite the stored user attributes.
            users_encoding: The encoding of that file.
            items_complete: Retire the items that are missing from this catalogue.
            rules: A TOML file or a mapping, which replaces the standing rules as `set_rules` does.
            **reading: Reading settings that differ from the fit's, such as `user_column`.

        Raises:
            InputError: If `rows` cannot be parsed with those settings, or are misdated.
        """
        from dclmdb_ext.pipeline.updates import describe_due_refit, update_model

        if rows is None and items is None and users is None and rules is None:
            raise InputError("update needs `rows`, `items`, `users` or `rules`")
        with _UPDATE_LOCK:
            batches = [] if rows is None else [rows]
            self._apply_result(
                update_model(
                    self.model,
                    self.runtime,
                    batches,
                    reading,
                    items,
                    items_encoding,
                    users=users,
                    users_encoding=users_encoding,
                    items_complete=items_complete,
                    rules=rules,
                )
            )
        if message := describe_due_refit(self.model):
            self.notes += (message,)
            warn(message)
        return self

    def set_rules(self, **rules: Unpack[RuleOptions]) -> Self:
        """Replace the standing rules, which apply to every list and are saved with the model.

        Args:
            **rules: `allow`, `deny`, `where` and `boost`, as in a request. Passing no keywords
                clears the rules.

        Raises:
            InputError: If a rule is invalid, or does not match the catalogue.
        """
        with _UPDATE_LOCK:
            model = standing_rules.replace_rules(self.model, standing_rules.load_rules(rules))
            self._engine = InferenceEngine(model, self.runtime)
        return self

    @property
    def rules(self) -> RuleOptions:
        """A copy of the standing rules, as keywords of `set_rules`."""
        return json.loads(self.model.rules or "{}")

    @property
    def version(self) -> str:
        """The version that the server and exports report for this model once it is saved."""
        model = self.model
        if (version := _VERSIONS.get(model)) is None:
            # A file of an older format would be saved differently, so the file itself is hashed.
            path, checksum = _SOURCE_FILES.get(model, (None, None))
            version = compute_version(path) if path and path.is_file() else None
            if version is None or not path or read_checksum(path) != checksum:
                version = compute_version(model)
            _VERSIONS[model] = version
        return version

    def __repr__(self) -> str:
        state = self._engine and describe_model(self._engine)
        return f"<{type(self).__name__}: {state or 'not fitted'}>"

    def _repr_html_(self) -> str | None:
        return render_model_html(self._engine, self.metrics) if self._engine else None

    def forget(self, users: Ids) -> Self:
        """Remove the ids, histories and vectors of `users`; later updates and fits skip them.

        `save` then records the deletion for every model that is saved to the same destination.

        Raises:
            InputError: If no user or no positive would remain.
        """
        from dclmdb_ext.pipeline.deletion import delete_users

        with _UPDATE_LOCK:
            self._apply_result(delete_users(self.model, users, self.runtime))
        return self

    def _apply_result(self, result: "UpdateResult") -> None:
        """Swap in the new engine. A request in progress continues with the previous engine."""
        model = exclude_users(result.model, self._deleted_users, self.runtime)
        self._engine = InferenceEngine(model, self.runtime)
        self._deleted_users = get_deleted_users(model) | self._deleted_users
        self.notes, self._permissions = result.notes, self._permissions.merge(result.permissions)
        with self._show_progress():
            for note in result.notes:
                logger.info("%s", note)

    def _get_fit_settings(self) -> dict[str, Any]:
        """Return the fit settings. A loaded model reuses its stored settings.

        The stored method must already be registered; its module is never imported here.
        """
        if not self._is_loaded:
            return self._settings
        from dclmdb_ext.methods import METHODS

        stored = self.model.settings
        if (method := METHODS.get(stored["method"])) is None:
            raise InputError(
                f"to fit again, first import and register the method {stored['method']!r}"
            )
        method_settings = {
            name: stored[name] for name in method.get_setting_names(stored) & stored.keys()
        }
        return method_settings | self.model.provenance.settings | self._settings

    @property
    def history(self) -> list[dict[str, float]]:
        """The metrics of each epoch of the first fit."""
        return self.metrics.get("history", [])

    def save(self, path: Location, *, overwrite: bool = False) -> None:
        """Save the model, without any user who was deleted at that destination.

        Args:
            path: A model file, a run directory or a binary file object.
            overwrite: Also replace a file that is not a model, or a model that has changed since
                this object loaded or saved it. An interaction log is never overwritten.

        Raises:
            InputError: If the existing file may not be replaced.
        """
        if not isinstance(path, str | os.PathLike):
            return save_model(self.model, path)
        file = resolve_model_path(path)
        check_replaceable(file, is_model_file, overwrite, self.model.provenance.sources.values())
        with _UPDATE_LOCK:
            checksum = None if overwrite else self._checksums.get(file.resolve())
            stored = commit_model(
                self.model, file, self._permissions, self.runtime, self._deleted_users, checksum
            )
            if stored.model is not self.model:
                self._engine = InferenceEngine(stored.model, self.runtime)
            self._deleted_users = stored.deleted_users
            self._checksums = self._checksums | {file.resolve(): stored.checksum}

    @classmethod
    def load(cls, path: Location, **runtime: Any) -> Self:
        """Open a saved model. This imports neither torch nor any method's code.

        Args:
            path: A model file, a run directory or a binary file object.
            **runtime: `device`, `backend`, `threads` or another runtime setting.

        Raises:
            InputError: If the file is missing, damaged or of a newer format.
        """
        if unknown := [name for name in runtime if name not in RuntimeSettings.get_fields()]:
            raise InputError(
                f"unknown keyword {unknown[0]!r}; load accepts "
                + ", ".join(RuntimeSettings.get_fields())
            )
        self = cls.__new__(cls)
        self._initialize_state(runtime)
        if isinstance(path, str | os.PathLike):
            file = resolve_model_path(path)
            model, self._deleted_users, checksum = open_model(file, self.runtime)
            _SOURCE_FILES[model] = file.resolve(), checksum
            self._permissions, self._checksums = (
                FilePermissions.from_paths([file]),
                {file.resolve(): checksum},
            )
        else:
            model = parse_model(path.read(), "the file")
            self._deleted_users = get_deleted_users(model)
            if isinstance(path, io.BufferedReader | io.FileIO):
                self._permissions = FilePermissions.from_paths([Path(str(path.name))])
        self._engine, self._is_loaded = InferenceEngine(model, self.runtime), True
        return self

    def __getstate__(self) -> dict[str, Any]:
        """Support pickling for copies and other processes; `save` is the durable format."""
        if self._engine:
            self.save(file := io.BytesIO())
        return vars(self) | {"_engine": self._engine and file.getvalue()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if saved := state["_engine"]:
            self._engine = InferenceEngine(parse_model(saved, "the pickle"), self.runtime)
