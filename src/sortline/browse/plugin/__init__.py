"""A FiftyOne plugin with the operators (buttons) that Sortline adds to the App."""

from typing import Any

import fiftyone.operators as foo
from fiftyone.operators import types

from sortline.browse import actions, views
from sortline.browse.fields import CASE_FIELDS, ERRORS_FIELD, GROUPS_FIELD
from sortline.data.qc.tags import ANOMALIES_FIELD, DISAGREEMENTS_FIELD, SUSPECTS_FIELD

GROUP_SCOPE, SELECTION_SCOPE = "Their whole groups", "Only the selected items"


def get_crop_field(context: Any) -> str | None:
    """Return the field of the current patches view, or None while the App shows full images."""
    return getattr(context.view, "patches_field", None)


def get_selected_ids(context: Any) -> list[str]:
    """Return the ID of the open crop or image, or else the IDs of the selected ones."""
    return [context.current_sample] if context.current_sample else list(context.selected)


class ButtonOperator(foo.Operator):
    key: str
    text: str
    fields: tuple[str | None, ...]  # the button appears in the patches views of these; None is the image view
    has_prompt = False
    ui_location = types.Places.SAMPLES_GRID_ACTIONS

    @property
    def config(self) -> Any:
        return foo.OperatorConfig(
            self.key, self.text, unlisted=self.ui_location != ButtonOperator.ui_location, view_target=False
        )

    def resolve_placement(self, context: Any) -> Any:
        if context.dataset is None or get_crop_field(context) not in self.fields:
            return None
        return types.Placement(self.ui_location, types.Button(label=self.text, prompt=self.has_prompt))

    def execute(self, context: Any) -> None:
        ids = get_selected_ids(context)
        if not ids or get_crop_field(context) not in self.fields:
            context.ops.notify(
                f"Select one or more {'photos' if None in self.fields else 'crops'} first.", "warning"
            )
            return
        self.apply_action(context, ids)

    def apply_action(self, context: Any, ids: list[str]) -> None:
        raise NotImplementedError

    def finish_action(self, context: Any, message: str) -> None:
        context.ops.close_sample()
        context.ops.clear_selected_samples()
        context.ops.reload_dataset()
        context.ops.notify(message, "success")


class AcceptOperator(ButtonOperator):
    key = "accept"
    text = "Accept"
    fields: tuple[str, ...] = (ERRORS_FIELD, SUSPECTS_FIELD, DISAGREEMENTS_FIELD)
    accepts_correction = True

    def apply_action(self, context: Any, ids: list[str]) -> None:
        actions.resolve_cases(
            context.dataset, str(get_crop_field(context)), set(ids), self.accepts_correction
        )
        self.finish_action(context, f"Labels {'changed' if self.accepts_correction else 'kept'}: {len(ids)}.")


class KeepOperator(AcceptOperator):
    key = "keep"
    text = "Keep"
    fields = (*AcceptOperator.fields, ANOMALIES_FIELD)
    accepts_correction = False


class DeleteItemsOperator(ButtonOperator):
    key = "delete_items"
    text = "Delete"
    fields: tuple[str, ...] = (GROUPS_FIELD,)
    has_prompt = True
    default_scope = SELECTION_SCOPE

    def resolve_input(self, context: Any) -> Any:
        form = types.Object()
        self.add_form_fields(context, form)
        if get_crop_field(context) == GROUPS_FIELD:
            scopes = [GROUP_SCOPE, SELECTION_SCOPE]
            form.enum("scope", scopes, label="Apply to", default=self.default_scope, view=types.RadioView())
        return types.Property(form, view=types.View(label=self.text))

    def add_form_fields(self, context: Any, form: Any) -> None:
        pass

    def apply_action(self, context: Any, ids: list[str]) -> None:
        name = context.params.get("name")
        apply_to_groups = context.params.get("scope", self.default_scope) == GROUP_SCOPE
        if get_crop_field(context) == ANOMALIES_FIELD:
            actions.label_anomalous_items(context.dataset, set(ids), name)
        else:
            actions.label_grouped_items(context.dataset, set(ids), name, apply_to_groups)
        self.finish_action(context, f"Named {name}." if name else "The boxes are deleted.")


class LabelItemsOperator(DeleteItemsOperator):
    key = "name_items"
    text = "Name"
    fields = (GROUPS_FIELD, ANOMALIES_FIELD)
    default_scope = GROUP_SCOPE

    def add_form_fields(self, context: Any, form: Any) -> None:
        class_names = ", ".join(context.dataset.default_classes)
        form.str("name", label="Class", description=f"A new class, or one of: {class_names}", required=True)


class EditImageOperator(ButtonOperator):
    key = "edit_photo"
    text = "Photo"
    fields = CASE_FIELDS

    def apply_action(self, context: Any, ids: list[str]) -> None:
        sample_ids = context.view.select(ids).values("sample_id")
        context.ops.close_sample()
        context.ops.clear_selected_samples()
        image_view = views.build_image_view(
            context.dataset, include_heatmap=get_crop_field(context) == ANOMALIES_FIELD
        )
        context.ops.set_view(view=image_view.select(sample_ids))


class ApproveOperator(ButtonOperator):
    key = "approve"
    text = "Approve"
    fields = (None,)

    def apply_action(self, context: Any, ids: list[str]) -> None:
        approved_count = actions.approve_samples(context.dataset, ids)
        self.finish_action(context, f"Photos approved: {approved_count}.")


def register(plugin: Any) -> None:
    for button in (
        AcceptOperator,
        KeepOperator,
        LabelItemsOperator,
        DeleteItemsOperator,
        EditImageOperator,
        ApproveOperator,
    ):
        plugin.register(button)
        # An operator has a single placement, so register a subclass for the sample modal.
        modal_attributes = {"key": f"{button.key}_open", "ui_location": types.Places.SAMPLES_VIEWER_ACTIONS}
        plugin.register(type(button.__name__, (button,), modal_attributes))
