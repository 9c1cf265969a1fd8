"""`check`: whether the Hessian of a loss is the one that its author has in mind."""

from collections.abc import Callable, Iterable, Iterator, Sequence

import jax
import numpy as np

from hvp._check import coupling, differences, isolated, non_finite, products, randomness
from hvp._check.findings import CheckReport, Finding
from hvp._check.outer_state import OuterState
from hvp._check.probes import Probes, path_of
from hvp._check.survey import Survey
from hvp._check.trial import Trial
from hvp._compiler.frontend.call import Call
from hvp._compiler.frontend.objective import Objective
from hvp._compiler.options import Curvature, Options
from hvp._operators import interface
from hvp._operators.planned import Planned
from hvp._operators.sources import Hosted
from hvp._problems.frameworks import problem_of
from hvp._problems.options import read_options
from hvp._problems.protocol import NoSecondDerivative, NotCompiled, Problem, RandomLoss
from hvp._runtime import devices, residency
from hvp._runtime.types import Function, PyTree, Wrt

DEVICE, CALLBACKS, SECOND_DERIVATIVE = "device", "host callbacks", "second derivative"
TRANSLATION = "translation"

_TOPICS = (
    DEVICE,
    CALLBACKS,
    non_finite.TOPIC,
    randomness.TOPIC,
    products.USE,
    SECOND_DERIVATIVE,
    products.SYMMETRY,
    differences.TOPIC,
)


def check(
    loss: Function,
    params: PyTree,
    *args: PyTree,
    wrt: Wrt = None,
    has_aux: bool = False,
) -> CheckReport:
    """Look for reasons why the Hessian of `loss(params, *args)` might be wrong or slow.

    It looks for NaN and infinity, randomness, unused parameters, work that leaves the GPU and
    examples that affect each other. It also tests that the Hessian is symmetric, and that its
    products agree with finite differences of the gradient.

    That takes one compilation and about twenty products. A small batch is enough, and is quicker.

    It calls the loss at least three times, and puts back the random generators and counters that it
    can reach. To take differences it holds every ReLU and pooling window as it is, and computes
    16-bit values in float32. Kinks inside a solver's loop cannot be held, and are inconclusive.

    Args:
        loss, params, *args, wrt, has_aux: As for `hvp`. A wrong call raises as it does there.

    Returns:
        A report to print. Each of its `.findings` says what is wrong, where, and what to do, and
        `.ok` is whether none of them is a fault.

    Example:
        >>> import jax.numpy as jnp
        >>> report = check(jnp.linalg.norm, jnp.zeros(3))
        >>> report.ok, report.findings[0].topic
        (False, 'finite values')
    """
    options = read_options(Curvature.HESSIAN, None, None, has_aux)
    problem = problem_of({"loss": loss}, params, wrt, options)
    try:
        try:
            loss, params, args, wrt, options = problem.in_jax(args)
        except NotCompiled as instead:
            return _report_without_jax(problem, _untranslated(instead))
    except RandomLoss as error:
        finding = Finding(randomness.TOPIC, True, error.problem, error.remedy)
        return _report_without_jax(problem, [finding])
    needs_gpu = residency.demand.is_active
    # Its own comparisons run on the host, and NaN is something to report, not to stop at.
    with (
        residency.demanding(False),
        jax.transfer_guard("allow"),
        jax.default_matmul_precision("highest"),
        jax.debug_nans(False),
        jax.debug_infs(False),
        np.errstate(all="ignore"),
    ):
        call = Call({"loss": loss}, params, args, wrt)
        if any(isinstance(array, jax.core.Tracer) for array in call.arrays):
            raise TypeError(
                "check needs the values of its arrays. Call it outside jit, vmap and grad."
            )
        examination = _Examination(call, params, args, options, needs_gpu)
        examination.run()
        return examination.report()


def _untranslated(instead: NotCompiled) -> list[Finding]:
    """Why PyTorch's own products are used, and what is wrong with those."""
    problem = f"The loss has no translation to JAX, because {instead}."
    remedy = "Nothing: operators then use PyTorch's own products, which are slower."
    findings = [Finding(TRANSLATION, False, problem, remedy)]
    try:
        source = Hosted(instead.host(warns=False))
    except NoSecondDerivative as error:
        return [Finding(SECOND_DERIVATIVE, True, error.problem, error.remedy), *findings]
    if hint := interface.traits_of(Planned(source)).non_finite_hint():
        findings.insert(0, Finding(non_finite.TOPIC, True, hint, "Mend that, and check again."))
    elif source.asymmetry:
        problem = f"A backward hook makes the matrix {source.asymmetry:.1%} from symmetric."
        findings.insert(0, Finding(products.SYMMETRY, True, problem, "Remove the hook."))
    return findings


def _report_without_jax(problem: Problem, findings: list[Finding]) -> CheckReport:
    place, found = devices.describe(devices.devices_of(())), {x.topic for x in findings}
    examined = (non_finite.TOPIC, randomness.TOPIC, SECOND_DERIVATIVE)
    passed = () if any(x.is_fault for x in findings) else examined
    skipped = tuple(topic for topic in _TOPICS if topic not in {*found, *passed})
    return CheckReport(place, problem.space.size, tuple(findings), passed, skipped)


class _Examination:
    def __init__(
        self, call: Call, params: PyTree, args: Sequence[PyTree], options: Options, needs_gpu: bool
    ) -> None:
        self._call, self._params, self._args = call, params, args
        self._options, self._needs_gpu = options, needs_gpu
        self._devices = devices.devices_of(call.arrays)
        self._findings: list[Finding] = []
        self._examined: list[str] = []

    def report(self) -> CheckReport:
        found = {finding.topic for finding in self._findings}
        return CheckReport(
            devices.describe(self._devices),
            self._call.space.size,
            tuple(sorted(self._findings, key=lambda finding: not finding.is_fault)),
            tuple(topic for topic in dict.fromkeys(self._examined) if topic not in found),
            tuple(topic for topic in _TOPICS if topic not in self._examined),
        )

    def _record(self, topic: str, findings: Iterable[Finding] = ()) -> bool:
        """Returns whether there was a fault."""
        findings = list(findings)
        self._examined.append(topic)
        self._findings += findings
        return any(finding.is_fault for finding in findings)

    def _attempt(self, topic: str, examine: Callable[[], Iterable[Finding]]) -> bool:
        """Like `_record`. An error, such as the loss's own at a nearby point, becomes a note."""
        try:
            return self._record(topic, examine())
        except Exception as error:  # noqa: BLE001
            if not any(finding.topic == topic for finding in self._findings):
                self._findings.append(_not_examined(topic, error))
            return False

    def run(self) -> None:
        call, has_aux = self._call, self._options.has_aux
        self._record(DEVICE, self._device())
        statics = {f"args[{i}]": arg for i, arg in enumerate(self._args)}
        state = OuterState(call.functions | statics)
        objective = None
        try:
            objective = Objective(call, self._options)
            state.undo_leaks()
            survey = Survey(call, has_aux)
            self._record(randomness.TOPIC, randomness.examine(call, has_aux, survey, state))
            trial = self._differentiate(objective)
        except Exception as error:
            if randomness.is_nnx_mutation(error):
                self._record(randomness.TOPIC, [randomness.nnx_mutation(error)])
            elif objective is not None:
                self._record(randomness.TOPIC, [randomness.failed_repeat(error)])
            else:
                raise  # a wrong call
            return
        finally:
            state.undo_leaks()
        try:
            self._examine(survey, trial)
        except Exception as error:  # noqa: BLE001
            problem = f"check could not finish, so the Hessian is untested. {_describe(error)}"
            remedy = "If hvp(loss, params, v, *args) works, this is a fault in check: report it."
            self._record(SECOND_DERIVATIVE, [Finding(SECOND_DERIVATIVE, True, problem, remedy)])

    def _examine(self, survey: Survey, trial: Trial | None) -> None:
        call = self._call
        self._record(CALLBACKS, self._callbacks(survey, trial))
        used, segments = survey.used_leaves(), call.space.segments
        unused = [path_of(s) for s, flag in zip(segments, used, strict=True) if s.size and not flag]
        self._record(
            products.USE, [products.unused_leaves(unused, not any(used))] if unused else []
        )
        counted = {segment.path for segment in segments}
        if paths := [path for path in non_finite.bad_paths(self._params) if path in counted]:
            self._record(non_finite.TOPIC, [non_finite.bad_parameters(paths)])
        elif trial is not None:
            self._compute(trial, survey, used)

    def _differentiate(self, objective: Objective) -> Trial | None:
        try:
            return Trial(objective)
        except Exception as error:  # noqa: BLE001 (a derivative rule can raise anything)
            self._record(SECOND_DERIVATIVE, [_no_second_derivative(error)])
            return None

    def _compute(self, trial: Trial, survey: Survey, used: list[bool]) -> None:
        call = self._call
        trial.prepare()
        probes = Probes(trial, call.space.segments)
        v = probes.direction()
        try:
            first = trial.multiply(v)
        except NotImplementedError as error:  # some rules are found missing only when compiling
            self._record(SECOND_DERIVATIVE, [_no_second_derivative(error)])
            return
        self._record(SECOND_DERIVATIVE)

        as_written = trial.multiply_as_written(v) if trial.is_widened else None
        if as_written and not survey.has_float16:  # which every product widens
            as_written = as_written._replace(value=survey.value())
        data = non_finite.bad_data(self._params, self._args)
        for evaluation in filter(None, (first, as_written)):
            if not non_finite.is_finite(evaluation, probes):
                only_narrow = evaluation is as_written
                found = non_finite.explain(
                    evaluation, probes, survey, data, only_narrow=only_narrow
                )
                self._record(non_finite.TOPIC, found)
                return
        self._record(non_finite.TOPIC, non_finite.harmless(data))

        sample = products.Products(probes, v, first)
        if self._record(randomness.TOPIC, sample.repeatability(survey)):
            return
        self._record(products.USE, sample.zero_rows(used))
        self._record(products.ROUNDING, sample.rounding(as_written))
        self._record(products.SYMMETRY, sample.symmetry(survey))
        if not self._attempt(
            differences.TOPIC, lambda: isolated.examine(probes, survey, sample.noise)
        ):
            self._attempt(
                differences.TOPIC,
                lambda: differences.examine_products(probes, survey, sample.noise),
            )
            if survey.custom_derivatives():
                self._attempt(
                    differences.GRADIENT_TOPIC,
                    lambda: differences.examine_gradient(probes, survey, first),
                )
        if batch := coupling.find_batch(call, self._args):
            self._attempt(
                coupling.TOPIC,
                lambda: coupling.examine(call, batch, probes, v, first, sample.noise),
            )

    def _device(self) -> Iterator[Finding]:
        is_on_cpu = self._call.target.platform == "cpu"
        if is_on_cpu and jax.default_backend() != "cpu":
            is_chosen = devices.devices_of(())[0].platform == "cpu"  # by jax.default_device
            yield Finding(
                DEVICE,
                not is_chosen,
                "The parameters live on the CPU, so the work runs there although JAX has a GPU.",
                "Move them and the data with jax.device_put(tree, jax.devices('gpu')[0]).",
            )
        elif notice := devices.unused_gpu_notice(self._devices):
            remedy = "Nothing, if that is meant: the answers are the same, and only slower."
            yield Finding(DEVICE, False, f"The work runs on the CPU: {notice}.", remedy)

    def _callbacks(self, survey: Survey, trial: Trial | None) -> Iterator[Finding]:
        sites = survey.callbacks()
        in_rules = sorted(set(trial.callbacks if trial else ()) - {site.what for site in sites})
        if sites or in_rules:
            yield Finding(
                CALLBACKS,
                self._needs_gpu,
                "The loss makes a host callback, which stops the device to run Python. That is "
                "slow, and an error under gpu_only.",
                "Remove prints, and write the rest with jax.numpy.",
                sites=(*map(str, sites), *(f"{name} in a derivative rule" for name in in_rules)),
            )


def _no_second_derivative(error: Exception) -> Finding:
    return Finding(
        SECOND_DERIVATIVE,
        True,
        f"The loss cannot be differentiated twice. {_describe(error)}",
        "Write that operation with jax.numpy, give it a custom_jvp whose rule is itself "
        "differentiable, or use lax.scan in place of a while_loop.",
    )


def _not_examined(topic: str, error: Exception) -> Finding:
    return Finding(
        topic,
        False,
        f"This test runs the loss on slightly changed inputs, and failed there. {_describe(error)}",
        "Nothing is known to be wrong. If the loss refuses such inputs, check a version that "
        "accepts them.",
    )


def _describe(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"
