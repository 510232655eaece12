"""All that nbdist replaces in other people's code, or recognises there by a name or a text."""

from typing import NamedTuple


class Target(NamedTuple):
    path: str  # "module:Class.attribute", "module:attribute" or "module".
    parameters: str = ""  # Their names. After a closing ", ...", any others may follow.
    text: str = ""  # A regular expression that the module's source must match.
    versions: str = ""  # If the row is not for all: one that the library's version must begin with.

    @property
    def module(self) -> str:
        return self.path.partition(":")[0]

    @property
    def library(self) -> str:
        return self.module.partition(".")[0]

    @property
    def attribute(self) -> str:
        return self.path.partition(":")[2]

    @property
    def name(self) -> str:
        return self.attribute.rpartition(".")[2]


_C10D = "torch.distributed.distributed_c10d"
_DDP = "torch.nn.parallel.distributed:DistributedDataParallel"
_FSDP = "torch.distributed.fsdp._fully_shard._fsdp_state:FSDPState"
_TRAINER = "transformers.trainer:Trainer"
_OPTIMIZATION = "loops.optimization.automatic:_AutomaticOptimization"
_MESH = "torch.distributed.device_mesh"
# Lightning's, of DDP on Apple silicon and of "ddp_notebook" on Windows.
STRATEGY_REFUSALS = ("from the DDP family are not supported", "forking is not supported")
_REFUSALS = ".*".join(STRATEGY_REFUSALS)
LIGHTNING = ("lightning.pytorch", "pytorch_lightning")
FABRIC = ("lightning.fabric", "lightning_fabric")

# By the reason, which completes "nbdist needs to".
_TABLE = {
    "make its process group": [
        Target(
            f"{_C10D}:_new_process_group_helper",
            "group_size, group_rank, global_ranks_in_group, backend, ...",
        ),
        Target(f"{_MESH}:get_backend", "group"),
    ],
    "let a pasted script adopt the cluster's group": [
        Target(f"{it}:init_process_group") for it in ("torch.distributed", _C10D, _MESH)
    ],
    "give a solo cell groups of its own": [Target(f"{_C10D}:_world")],
    "pair the collectives in futures' callbacks": [
        Target("torch._C:Future.then"),
        Target("torch._C:Future.add_done_callback"),
    ],
    "tell DDP's collectives from the user's": [
        Target("torch.autograd.graph:_engine_run_backward"),
        Target("torch.distributed.algorithms.ddp_comm_hooks.default_hooks:allreduce_hook"),
    ],
    "recover a DDP model, and compress its gradients": [
        Target(f"{_DDP}.__init__"),
        Target(f"{_DDP}._ddp_init_helper", "self, parameters, ..."),
        Target(f"{_DDP}._pre_forward"),
        Target(f"{_DDP}._post_forward", "self, output"),
        Target(f"{_DDP}.register_comm_hook", "self, state, hook"),
        Target(f"{_DDP}._register_builtin_comm_hook", "self, comm_hook_type"),
    ],
    "recover an FSDP2 model": [
        Target("torch.distributed._composable_state:_State.__init__"),
        Target(f"{_FSDP}._pre_forward", text=r"class FSDPState\(_State\b.*super\(\).__init__\(\)"),
        Target(f"{_FSDP}._pre_backward"),
    ],
    "refuse what was made before the ranks changed": [
        Target("torch.utils.data.dataloader:_BaseDataLoaderIter._reset"),
        Target("torch.distributed.optim.zero_redundancy_optimizer:ZeroRedundancyOptimizer.step"),
        Target(f"{_MESH}:DeviceMesh.get_group", text="_dim_group_(names|infos)"),
        Target("accelerate.data_loader:BatchSamplerShard.__iter__"),
        Target("accelerate.data_loader:IterableDatasetShard.__iter__"),
    ],
    "notice ranks that train apart": [
        Target("torch.utils.data.distributed:DistributedSampler.__iter__", "self"),
        Target("accelerate.optimizer:AcceleratedOptimizer.step", text=r"self\.accelerator_state"),
    ],
    "refuse ranks that scale the loss differently": [
        Target(f"{_DDP}.forward"),
        Target(f"{_DDP}._match_all_reduce_for_bwd_pass", "self"),
        Target("torch.amp.grad_scaler:GradScaler.scale", "self, outputs"),
        Target("accelerate.accelerator:Accelerator.prepare_model", text=r"self\.scaler\b"),
    ],
    "unscale on a rank that was dealt no batch": [
        Target("torch.amp.grad_scaler:GradScaler._check_scale_growth_tracker", "self, funcname"),
    ],
    "load one rank's part of a spread model": [
        Target("transformers.modeling_utils:_get_resolved_checkpoint_files"),
        Target("transformers.modeling_utils:get_checkpoint_shard_files"),
        Target("transformers.modeling_utils:safe_open"),
        Target("transformers.core_model_loading:_materialize_copy", "tensor, device, dtype"),
        Target("transformers.modeling_utils:PreTrainedModel._load_pretrained_model"),
    ],
    "clip and unscale all ranks' gradients of a spread model": [
        Target("torch.nn.utils:clip_grad_norm_", "parameters, max_norm, norm_type, ..."),
        Target("torch.nn.utils.clip_grad:clip_grad_norm_", "parameters, max_norm, norm_type, ..."),
        Target("torch.nn.utils:get_total_norm", "tensors, norm_type, ..."),
        Target(
            "torch.amp.grad_scaler:GradScaler._unscale_grads_", "self, optimizer, inv_scale, ..."
        ),
        Target("accelerate.accelerator:Accelerator.clip_grad_norm_", "self, parameters, ..."),
    ],
    "save all of a spread model": [
        Target("peft.peft_model:PeftModel.save_pretrained"),
        Target("torch.optim.optimizer:Optimizer.state_dict", "self"),
        Target("transformers.modeling_utils:revert_weight_conversion", "model, state_dict"),
        Target(f"{_TRAINER}._save_optimizer_and_scheduler", "self, output_dir"),
        Target(f"{_TRAINER}._load_optimizer_and_scheduler", "self, checkpoint"),
    ],
    "load an uploaded model or data set without the hub": [
        Target("huggingface_hub.utils._http:hf_request_event_hook", "request", versions="[1-9]"),
        # transformers 4 needs such a version.
        Target(
            "huggingface_hub.utils._http:UniqueRequestIdAdapter.send",
            "self, request, ...",
            versions="0",
        ),
        Target("huggingface_hub.hf_api:file_exists", "repo_id, filename, ..."),
        Target("datasets.load:dataset_module_factory", "path, revision, ..."),
    ],
    "bring shared folders up to date at a barrier": [
        Target(f"{module}:{name}", parameters)
        for module in ("torch.distributed", _C10D)
        for name, parameters in (
            ("barrier", "group, ..."),
            ("monitored_barrier", "group, ..."),
            ("broadcast_object_list", "object_list, src, group, ..."),
        )
    ],
    "share a distributed checkpoint": [
        Target("torch.distributed.checkpoint.utils", text=r"dist\.broadcast_object_list\(")
    ],
    "keep a share's open files out of a cell's way on Windows": [
        Target(f"os:{name}") for name in ("rename", "replace", "rmdir")
    ],
    "refuse a Trainer or a Fabric that does not fit the ranks": [
        *(Target(f"{it}.trainer.trainer:Trainer.__init__") for it in LIGHTNING),
        *(
            Target(f"{it}.trainer.connectors.accelerator_connector", text=_REFUSALS)
            for it in LIGHTNING
        ),
        *(Target(f"{it}.fabric:Fabric.__init__") for it in FABRIC),
        *(Target(f"{it}.connector", text=_REFUSALS) for it in FABRIC),
        *(Target(f"{it}.plugins.environments:TorchElasticEnvironment") for it in FABRIC),
        *(Target(f"{it}.strategies.ddp", text=r"self\._start_method") for it in LIGHTNING + FABRIC),
    ],
    "give Lightning's checkpoints a folder on each machine": [
        Target(f"{it}.callbacks.model_checkpoint:ModelCheckpoint.setup", "self, trainer, ...")
        for it in LIGHTNING
    ],
    "share a Trainer's batches under --together": [
        Target(f"{_TRAINER}.train", "self, resume_from_checkpoint, ..."),
        Target(f"{_TRAINER}.get_batch_samples", text=r"in enumerate\(batch_samples\)"),
        Target(f"{_TRAINER}.training_step", "self, model, inputs, num_items_in_batch"),
        Target(f"{_TRAINER}.evaluation_loop", "self, dataloader, ..."),
        Target(f"{_TRAINER}.prediction_step", "self, model, inputs, ..."),
        Target(f"{_TRAINER}.log", "self, logs, ..."),
        *(Target(f"{_TRAINER}.{it}") for it in ("evaluate", "save_model", "_save_rng_state")),
        *(Target(f"{_TRAINER}.is_{it}_process_zero") for it in ("world", "local")),
        Target("transformers.trainer_callback:CallbackHandler.call_event", "self, event, ..."),
        Target("transformers.training_args:TrainingArguments.should_save"),
        Target("transformers.training_args:TrainingArguments.__post_init__", text="_setup_devices"),
    ],
    "share Lightning's batches under --together": [
        Target(f"{package}.{path}", parameters)
        for package in LIGHTNING
        for path, parameters in (
            ("trainer.trainer:Trainer._run", ""),
            ("trainer.trainer:Trainer._run_stage", "self"),
            ("trainer.connectors.checkpoint_connector:_CheckpointConnector.resume_start", ""),
            (f"{_OPTIMIZATION}._make_closure", "self, kwargs, optimizer, batch_idx"),
            (f"{_OPTIMIZATION}._optimizer_step", ""),
            ("strategies.single_device:SingleDeviceStrategy.is_global_zero", ""),
            ("strategies.strategy:Strategy.broadcast", ""),
            ("strategies.strategy:Strategy.reduce_boolean_decision", ""),
            ("strategies.strategy:Strategy.validation_step", ""),
            ("strategies.strategy:Strategy.test_step", ""),
        )
    ],
    "hide IPython's advice when Lightning answers Stop with sys.exit": [
        Target("IPython.core.interactiveshell:warn", text="To exit:")
    ],
    "tell libraries of a solo cell, or of the cluster's new size": [
        Target("lightning_utilities.core.rank_zero:rank_zero_only"),
        Target("accelerate.state:PartialState._shared_state"),
        Target("accelerate.state:AcceleratorState._shared_state"),
        Target("accelerate.state:GradientState._shared_state"),
        Target("ultralytics.utils:RANK"),
    ],
    "send the output of threads to their own cell": [
        Target("threading:Thread.start"),
        Target("concurrent.futures.thread:ThreadPoolExecutor.submit"),
    ],
    "let Stop reach a finalizer, and the processes that a cell waits for": [
        Target("sys:unraisablehook"),
        Target("multiprocessing.process:BaseProcess.start"),
        Target("concurrent.futures.process:ProcessPoolExecutor.shutdown", text=r"\._processes\b"),
    ],
    "let Stop end a wait on Windows": [
        Target("threading:Event.wait", "self, timeout"),
        Target("threading:Thread.join", "self, timeout"),
        Target("concurrent.futures:Future.result", "self, timeout"),
        Target("concurrent.futures:Future.exception", "self, timeout"),
        Target("queue:Queue.get", "self, block, timeout"),
    ],
    "ask for a rank's input in the notebook": [Target("builtins:input"), Target("getpass:getpass")],
    "debug a rank from the notebook": [
        Target("pdb:set_trace"),
        Target("IPython.core.interactiveshell:InteractiveShell.debugger", "self, force"),
    ],
    "give spawned processes what cells define": [
        Target("multiprocessing.spawn:get_preparation_data", "name", "init_main_from_path"),
        Target("multiprocessing.reduction:dump", "obj, file, protocol"),
    ],
    "end a script's log handlers with it": [Target("logging:Logger.addHandler", "self, hdlr")],
    "show progress bars as text, and one for all ranks": [
        Target("tqdm.auto", text=r"from \.autonotebook import"),
        Target("tqdm.std:tqdm.__iter__"),
    ],
    "fill an Output widget on a rank": [
        Target("ipywidgets.widgets.widget_output:Output.__enter__"),
        Target("ipywidgets.widgets.widget_output:Output.__exit__"),
    ],
    "complete and inspect the ranks' names": [
        Target("IPython.core.completer:IPCompleter.completions", "self, text, offset"),
        Target("ipykernel.kernelbase:Kernel.do_inspect", "self, code, cursor_pos, ..."),
    ],
}
REASONS = {target: reason for reason, targets in _TABLE.items() for target in targets}
TARGETS = {target.path: target for target in REASONS}
