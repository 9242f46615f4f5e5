"""The machine: files that are written safely, worker processes, memory limits and progress logs."""
