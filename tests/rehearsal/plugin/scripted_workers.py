"""A vLLM plugin that scripts whichever GPU worker was chosen, so a command needs no change."""


def register():
    from vllm.utils.import_utils import resolve_obj_by_qualname
    from vllm.v1.worker import worker_base

    from tests.rehearsal import link_resets
    from tests.rehearsal.settings import Rehearsal

    def resolve(name):
        from tests.rehearsal.worker import Scripted

        found = resolve_obj_by_qualname(name)
        is_worker = issubclass(found, worker_base.WorkerBase)
        return type(found.__name__, (Scripted, found), {}) if is_worker else found

    worker_base.resolve_obj_by_qualname = resolve
    if reports := Rehearsal.from_environment().reports:
        link_resets.listen(reports)
