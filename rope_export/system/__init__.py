"""Deals with the machine: safe writing of files, worker processes, memory limits and progress logs."""
