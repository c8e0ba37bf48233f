"""How operators reach the extension: conversion, `enable`, the operator table and the casts."""
