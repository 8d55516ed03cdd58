"""Imports every command's views, which registers them, since `show` opens any result."""

# ruff: noqa: F401
import dryfit._commands.bench.log_view
import dryfit._commands.bench.view
import dryfit._commands.calibrate.view
import dryfit._commands.catalog.view
import dryfit._commands.correct.view
import dryfit._commands.memory.recording_view
import dryfit._commands.memory.view
import dryfit._commands.plan.view
import dryfit._commands.profile.view
import dryfit._commands.rank.view
import dryfit._commands.run.view
import dryfit._commands.serve.view
import dryfit._commands.show.comparison_view
import dryfit._commands.show.memory_log_view
import dryfit._commands.show.parts_view
import dryfit._commands.show.serving.view
import dryfit._commands.show.view
import dryfit._commands.speed.view
import dryfit._commands.split.view
import dryfit._commands.validate.view
import dryfit._commands.weights.manifest_view
import dryfit._commands.weights.view
